#include "tests/fuzz/targets.h"

#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/json.h"
#include "base/number.h"
#include "data/tiles.h"
#include "dist/launch/handshake.h"
#include "dist/launch/socket.h"
#include "model/families/families.h"
#include "model/files/safetensors.h"
#include "tests/data/fixtures.h"
#include "tools/explain/explain.h"
#include "train/options.h"

static Text text_of(const char *words) { return (Text){.data = (char *)double_quoted(words), .size = strlen(words)}; }

/* Writes the input under this name, beside a picture and a file of records. */
static Path as_file(const char *name, Text input) {
    static const char *folder;
    if (!folder) {
        folder = fresh_path("fuzz");
        write_bytes(path_join(folder, "a.gif").text, as_gif((Size){16, 8}, 3));
        write_bytes(path_join(folder, "a.jsonl").text, text_of("{'image': 'a.gif', " QUESTION("a", "b") "}"));
    }
    Path path = path_join(folder, name);
    remove(path.text); /* file systems flush a file that is overwritten */
    write_bytes(path.text, input);
    return path;
}

/* What the index accepts must load. */
static void open_and_load(DataOptions options) {
    Error err;
    options.decode = true;
    options.fit_tiles = true;
    options.max_seq_length = 800;
    Dataset *dataset = dataset_open(&options, test_tokenizer(), NULL, &err);
    for (int64_t id = 0; dataset && id < min64(dataset_samples(dataset), 8); id++) {
        Pack pack;
        assert_ok(dataset_load(dataset, id, &pack, &err), err);
        assert_in_range(pack.rows, 2, options.max_seq_length * sequences_in(pack.samples[0]));
        pack_free(&pack);
    }
    assert_null(strchr(dataset ? dataset_bad_samples(dataset)->summary.data : err.text, '\033'));
    dataset_close(dataset);
}

static void run_records(Text input) {
    DataOptions options = test_options();
    Path path = as_file("records", input);
    options.dataset = (Strings){(char *[]){path.text}, 1};
    open_and_load(options);
}

static void seed_records(Text seeds[]) {
    seeds[0] = text_of("{'image': ['a.gif'], 'id': NaN, " QUESTION("<image>\\u00e9", "b") "}\r\n{'text': 'plain'}\n");
    seeds[1] = text_of("[{'instruction': 'a', 'input': 'b', 'output': 1.5, 'history': [['c', 'd']], 'system': "
                       "'e'},\n{'video': 'a.gif', 'conversation': [{'human': '<video>', 'assistant': 'g'}]}]");
    seeds[2] = text_of(
        "{'tools': [{'name': 'f'}], 'messages': [{'role': 'user', 'content': [{'type': 'image_url', 'image_url': "
        "{'url': 'data:;base64,R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7'}}]}, {'role': 'assistant', "
        "'loss': true, 'tool_calls': [{'name': 'f', 'arguments': '{}'}]}, {'role': 'tool', 'content': 'x'}]}");
    seeds[3] = as_utf16(seeds[1].data, true);
}

static void run_pairs(Text input) {
    DataOptions options = test_options();
    Path path = as_file("pairs", input);
    options.dataset = (Strings){(char *[]){path.text}, 1};
    options.pairs = true;
    open_and_load(options);
}

static void seed_pairs(Text seeds[]) {
    seeds[0] = text_of("{'image': 'a.gif', 'question': 'a', 'chosen': 'b', 'rejected': {'from': 'gpt', 'value': 'c'}}");
    seeds[1] = text_of("{" QUESTION(
        "<image>", "b") ", 'images': ['a.gif'], 'rejected_images': ['a.gif', './a.gif'], "
                        "'rejected_response': [{'role': 'assistant', 'content': 'c'}]}\n"
                        "{" QUESTION("a", "b") ", 'rejected_messages': [{'human': 'c', 'assistant': 'd'}]}");
    seeds[2] = text_of("{'prompt': [{'role': 'user', 'content': 'a'}], 'chosen': [{'role': 'assistant', 'content': "
                       "'b'}], 'rejected': [{'role': 'user', 'content': 'a'}, {'role': 'assistant', 'content': 'c'}]}");
}

static void run_meta(Text input) {
    DataOptions options = test_options();
    Path path = as_file("meta", input);
    options.meta_path = path.text;
    open_and_load(options);
}

static void seed_meta(Text seeds[]) {
    seeds[0] = text_of("{'a': {'root': '.', 'annotation': 'a.jsonl', 'repeat_time': 2.5, 'max_dynamic_patch': '4', "
                       "'data_augment': true}}");
    seeds[1] = text_of("# one\n{'a': {'annotation': '.\\\\a.jsonl', 'data_augment': False, 'root': None,}, // two\n}");
}

static bool tile_frame(void *size, const Image *frame) {
    uint8_t tiles[3 * 3 * 5 * 5];
    assert_memory_equal(&frame->size, size, sizeof(Size));
    cut_tiles(&(DataOptions){.force_image_size = 5, .use_thumbnail = true}, frame, (Size){2, 1}, false, tiles);
    return true;
}

static void run_image(Text input) {
    ImageHeader header;
    Error err;
    if (!image_header(NULL, &input, &header, &err) || header.size.width * header.size.height > 1 << 14) return;
    Size size = image_size(header, false);
    image_decode(&input, false, tile_frame, &size, &err);
}

static void seed_image(Text seeds[]) {
    Size size = {5, 3};
    const uint8_t *rgba = noise(size, 1);
    seeds[0] = as_jpeg(rgba, size, 6);
    seeds[1] = as_png(rgba, size, 7);
    seeds[2] = as_webp(rgba, size);
    seeds[3] = as_gif(size, 2);
    seeds[4] = as_grey16_png(300, size);
    seeds[5] = as_bmp(size, 32, 3, BYTES("\0\0\xff\0\0\xff\0\0\xff\0\0\0"), (Text){.data = (char *)rgba, .size = 60});
    seeds[6] = as_bmp(size, 4, 2, BYTES("\1\2\3\0\4\5\6\0"), BYTES("\3\x10\0\0\0\2\1\1\0\3\x01\x10\0\1"));
    seeds[7] = BYTES("GIF89a\1\0\1\0\x80\0\0\0\0\0\xff\xff\xff!\xf9\4\x0d\0\0\0\0,\0\0\0\0\1\0\1\0\x40\2\1D\0;");
}

static void decode_encoded(const Tokenizer *tokenizer, Text input, Text *decoded) {
    Tokens tokens = {0};
    tokenizer_encode(tokenizer, input.data, input.size, &tokens);
    text_extend(decoded, 0);
    for (int64_t i = 0; i < tokens.count; i++) tokenizer_decode(tokenizer, tokens.ids[i], decoded);
    free(tokens.ids);
}

/* Decoding gives the normal form, which is its own. */
static void run_text(Text input) {
    Text once = {0}, twice = {0};
    decode_encoded(test_tokenizer(), input, &once);
    decode_encoded(test_tokenizer(), once, &twice);
    assert_int_equal(once.size, twice.size);
    assert_memory_equal(once.data, twice.data, once.size);
    free(once.data);
    free(twice.data);
}

static void seed_text(Text seeds[]) {
    seeds[0] = BYTES("It's abab <t>> e\u0323\u0301 \u1100\u1161\u11a8 12\r\n\n  ##😀\0<img>");
}

static void open_and_encode(Path file) {
    Error err;
    Text decoded = {0};
    Tokenizer *tokenizer = tokenizer_open(path_parent(file.text).text, &err);
    if (tokenizer) decode_encoded(tokenizer, BYTES("abab ##<t> What is this?\n\n"), &decoded);
    tokenizer_close(tokenizer);
    free(decoded.data);
    remove(file.text);
}

static void run_vocabulary(Text input) { open_and_encode(as_file("tokenizer.json", input)); }

static void run_pieces(Text input) {
    Path config = as_file("tokenizer_config.json", text_of("{'add_bos_token': false}"));
    open_and_encode(as_file("tokenizer.model", input));
    remove(config.text);
}

static void seed_pieces(Text seeds[]) {
    Error err;
    Text file = {0};
    assert_ok(file_read_all("tests/fixture/internvl2_5/model/tokenizer.model", 1 << 20, &file, &err), err);
    seeds[0] = kept_text(file);
}

static void seed_vocabulary(Text seeds[]) {
    for (TokenizerForm form = MERGES_AS_STRINGS; form <= MERGES_AS_PAIRS; form++) {
        const char *file = read_text(string("%s/tokenizer.json", write_tokenizer(form, true)));
        seeds[form] = (Text){.data = (char *)file, .size = strlen(file)};
    }
}

/* A word a line, or a file of flags. */
static void run_flags(Text input) {
    Text copy = {0};
    text_append(&copy, input.data, input.size);
    Path file = as_file("flags.json", input);
    char *words[64] = {file.text}, *rest = copy.data[0] == '{' ? NULL : copy.data;
    int count = !rest;
    while (rest && count < COUNT_OF(words) - 1) words[count++] = strsep(&rest, "\n");
    Options options;
    Error err;
    if (options_parse(&options, "plan", count, words, &err) && options_for_ranks(&options, 3, &err))
        json_decref(options_json(&options, FLAGS_OF_JOB));
    options_free(&options);
    free(copy.data);
}

static void seed_flags(Text seeds[]) {
    seeds[0] = text_of("--model_name_or_path\n.\n--dataset\na\nb\n--bf16\n--learning_rate=1e-5\n--memory_limit\n80GB\n-"
                       "-packing\ntrue");
    seeds[1] = text_of("{'model_name_or_path': '.', 'max_steps': 3, 'target_modules': ['a', 'b'], 'freeze_llm': true, "
                       "'save_steps': 0.5}");
}

static void run_zero(Text input) {
    Path file = as_file("zero.json", input);
    Options options;
    Error err;
    if (options_parse(&options, "plan", 4, (char *[]){"--model_name_or_path", ".", "--deepspeed", file.text, NULL},
                      &err))
        options_for_ranks(&options, 2, &err);
    options_free(&options);
}

static void seed_zero(Text seeds[]) {
    seeds[0] = text_of("{'zero_optimization': {'stage': 3, 'offload_optimizer': {'device': 'cpu'}}, 'bf16': "
                       "{'enabled': 'auto'}, 'optimizer': {'type': 'AdamW', 'params': {'lr': 0.1, 'betas': [0.9, "
                       "0.99]}}, 'train_batch_size': 8, 'gradient_clipping': 1.0}");
}

static void run_config(Text input) {
    Error err;
    Config *config = config_read(path_parent(as_file("config.json", input).text).text, &err);
    if (!config) return;
    assert_in_range(config->text.layers, 1, MAX_LAYERS);
    assert_int_equal(config->text.attention.heads % config->text.attention.kv_heads, 0);
    config_free(config);
}

static void seed_config(Text seeds[]) { seeds[0] = text_of(read_text("tools/demo/config.json")); }

/* Every tensor that a header is accepted with must be readable. */
static void read_tensors(TensorFiles *files) {
    for (const StoredTensor *tensor = files->tensors; tensor && tensor < files->tensors + files->count; tensor++) {
        float values[4];
        Error err;
        int64_t elements = shape_elements(tensor->shape), count = min64(elements, COUNT_OF(values));
        assert_ok(tensor_read(files, tensor, elements - count, count, TYPE_F32, values, &err), err);
    }
}

static void run_safetensors(Text input) {
    TensorFiles files = {0};
    Error err;
    if (tensor_files_add(&files, as_file("weights.safetensors", input).text, &err)) read_tensors(&files);
    tensor_files_close(&files);
}

static void seed_safetensors(Text seeds[]) {
    static Text file;
    TensorHeader header = {0};
    tensor_header_add(&header, "a", (Shape){2, {2, 3}}, TYPE_F32);
    tensor_header_add(&header, "b", (Shape){1, {4}}, TYPE_BF16);
    file.size = 0;
    tensor_header_finish(&header, &file);
    memset(text_extend(&file, 32), 1, 32);
    seeds[0] = file;
}

static void run_shards(Text input) {
    TensorFiles files = {0};
    Error err;
    Path folder = path_parent(as_file("model.safetensors.index.json", input).text);
    if (tensor_files_add_folder(&files, folder.text, "model", &err)) read_tensors(&files);
    for (int i = 0; i < files.n_files; i++)
        assert_true(starts_with(files.paths[i], folder.text) && !strstr(files.paths[i], "/../"));
    tensor_files_close(&files);
}

static void seed_shards(Text seeds[]) {
    seed_safetensors(seeds);
    as_file("shard.safetensors", seeds[0]);
    seeds[0] = text_of("{'metadata': {}, 'weight_map': {'a': 'shard.safetensors', 'b': 'shard.safetensors'}}");
    seeds[1] = text_of("{'weight_map': {'a': 'x/../shard.safetensors'}}");
}

static void run_log(Text input) {
    Text log = {0};
    Findings findings = {0};
    text_append(&log, input.data, input.size);
    explain_paste(&log, &findings);
    free(log.data);
    free(findings.verdict.data);
    free(findings.follows.data);
    free(findings.unknown.data);
}

static void seed_log(Text seeds[]) {
    seeds[0] =
        text_of("  3%|# | 3/90 [00:09<04:00]\n[rank1]:[E101 00:00:00.0 ProcessGroupNCCL.cpp:616] [Rank 1] Watchdog "
                "caught collective operation timeout: WorkNCCL(SeqNum=7, OpType=ALLREDUCE, NumelIn=8, NumelOut=8, "
                "Timeout(ms)=600000)\n[rank0]:[Rank 0] Watchdog caught collective operation timeout: "
                "WorkNCCL(SeqNum=7, OpType=_ALLGATHER_BASE, NumelIn=2, NumelOut=4, Timeout(ms)=600000)\n");
}

/* A list of Flight Recorder dumps, one for each rank. */
static void run_dumps(Text input) {
    json_t *list = json_loadb(input.data, input.size, 0, NULL);
    Dumps dumps = {0};
    Findings findings = {0};
    Error err;
    for (int rank = 0; rank < min64(json_array_size(list), 8); rank++)
        assert_ok(dumps_add(&dumps, strf("rank_%d.json", rank).text, json_array_get(list, rank), &err), err);
    if (dumps.ranks.count) explain_dumps(&dumps, &findings);
    free(dumps.calls.items);
    json_decref(dumps.groups);
    json_decref(list);
    free(findings.verdict.data);
    free(findings.follows.data);
    free(findings.unknown.data);
}

static void seed_dumps(Text seeds[]) {
#define DUMP(number, size)                                                                                             \
    "{'pg_config': {'0': {'ranks': '[0, 1, 2]'}}, 'entries': [{'collective_seq_id': " #number                          \
    ", 'state': 'started', 'process_group': ['0'], 'profiling_name': 'nccl:all_reduce', 'input_sizes': [[" #size       \
    "]]}]}"
    seeds[0] = text_of("[" DUMP(1, 4) ", " DUMP(1, 8) "]");
    seeds[1] = text_of("[" DUMP(1, 4) ", " DUMP(2, 4) "]");
}

/* Sends the input to a door, over a socket that has no place in the network. True if it was let in. */
static bool is_admitted(Text input, const JobKey *job, bool is_signed, Guest *guest) {
    struct sockaddr_storage address = {.ss_family = AF_UNIX};
    socklen_t size = sizeof address;
    int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0),
        caller = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0);
    assert_true(bind(listener, (struct sockaddr *)&address, sizeof address.ss_family) == 0 && listen(listener, 1) == 0);
    assert_true(getsockname(listener, (struct sockaddr *)&address, &size) == 0 &&
                connect(caller, (struct sockaddr *)&address, size) == 0);
    Door *door = door_open(listener, job);
    Greeting greeting;
    assert_false(door_admit(door, 0, guest));
    assert_true(socket_receive(caller, &greeting, sizeof greeting, 0));
    Hello hello = {0};
    if (is_signed) {
        memcpy(&hello, input.data, min64(input.size, sizeof hello));
        hello_sign(&hello, &greeting, job);
        input = (Text){.data = (char *)&hello, .size = sizeof hello};
    }
    bool admitted = false;
    for (int64_t at = 0, piece = 1; at < input.size && socket_send(caller, input.data + at, piece, 0);
         piece = min64(3 * piece, input.size - at)) {
        at += piece;
        if (door_admit(door, 0, guest)) admitted = true;
    }
    if (admitted) close(guest->socket);
    door_close(door);
    close(listener);
    close(caller);
    return admitted;
}

/* The input comes from a stranger, from a caller who has the key, and from whatever listens where a rank calls. */
static void run_handshake(Text input) {
    enum { RANKS = 4 };
    JobKey job = job_key("job", "secret", RANKS);
    Guest guest;
    input.size = min64(input.size, 4096);
    assert_false(is_admitted(input, &job, false, &guest));
    if (is_admitted(input, &job, true, &guest)) {
        assert_in_range(guest.hello.rank, 0, RANKS - 1);
        assert_in_range(guest.hello.kind, 0, CALL_KINDS - 1);
        assert_in_range(guest.hello.contact.port, 0, UINT16_MAX);
        assert_true(strlen(guest.hello.contact.address) < sizeof guest.hello.contact.address);
        assert_true(strlen(guest.hello.contact.host) < sizeof guest.hello.contact.host);
    }
    int pair[2];
    assert_true(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, pair) == 0 &&
                socket_send(pair[0], input.data, input.size, 0));
    assert_int_not_equal(handshake_call(pair[1], (Hello){0}, &job, 0, 0), WELCOMED);
    close(pair[0]);
    close(pair[1]);
}

static void seed_handshake(Text seeds[]) {
    static Hello hello = {.rank = 3, .kind = FOR_DATA, .patience = 1000, .contact = {29500, "10.0.0.1", "node"}};
    static Greeting greeting_and_answer[2] = {{.protocol = PROTOCOL}};
    seeds[0] = (Text){.data = (char *)&hello, .size = sizeof hello};
    seeds[1] = (Text){.data = (char *)greeting_and_answer, .size = sizeof greeting_and_answer};
    JobKey job = job_key("job", "secret", 4);
    assert_true(is_admitted(seeds[0], &job, true, &(Guest){0}));
}

const Target TARGETS[] = {
    {"config", run_config, seed_config},
    {"safetensors", run_safetensors, seed_safetensors},
    {"shards", run_shards, seed_shards},
    {"log", run_log, seed_log},
    {"dumps", run_dumps, seed_dumps},
    {"records", run_records, seed_records},
    {"pairs", run_pairs, seed_pairs},
    {"meta", run_meta, seed_meta},
    {"image", run_image, seed_image},
    {"text", run_text, seed_text},
    {"vocabulary", run_vocabulary, seed_vocabulary},
    {"pieces", run_pieces, seed_pieces},
    {"flags", run_flags, seed_flags},
    {"zero", run_zero, seed_zero},
    {"handshake", run_handshake, seed_handshake},
    {NULL, NULL, NULL},
};
