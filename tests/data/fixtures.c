#include "tests/data/fixtures.h"

#include <stdio.h>

#include <gif_lib.h>
#include <jpeglib.h>
#include <png.h>
#include <utf8proc.h>
#include <webp/encode.h>

#include "base/json.h"
#include "base/memory.h"
#include "base/number.h"
#include "base/random.h"
#include "model/families/family.h"

static void *kept(void *block) {
    static void **blocks; /* reachable, so that the leak checker leaves them alone */
    static int count;
    APPEND(blocks, count, block);
    return block;
}

Text kept_text(Text text) {
    kept(text.data);
    return text;
}

static json_t *byte_entries(void) {
    json_t *entries = json_object();
    for (int byte = 0, next = 256; byte < 256; byte++) {
        uint8_t written[5] = {0};
        utf8proc_encode_char((byte > 32 && byte < 127) || (byte > 160 && byte != 173) ? byte : next++, written);
        json_object_set_new(entries, (char *)written, json_integer(byte));
    }
    return entries;
}

const char *write_tokenizer(TokenizerForm form, bool with_images) {
    static const char *const merges[][2] = {{"#", "#"}, {"Ċ", "Ċ"}, {"b", "c"}, {"a", "b"},   {"a", "a"}, {"aa", "aa"},
                                            {"Ġ", "a"}, {"'", "s"}, {"1", "2"}, {"ab", "ab"}, {"a", "bc"}};
    static const char *const added[] = {"<|im_start|>", "<|im_end|>", "<t>",          "<t>>",
                                        "<img>",        "</img>",     "<IMG_CONTEXT>"};
    json_t *entries = byte_entries(), *list = json_array(), *tokens = json_array(), *by_text = json_object();
    const char *folder = fresh_path("model"), *lines = "#version: 0.2\r\n";
    int id = 256;
    for (int i = 0; i < COUNT_OF(merges); i++) {
        const char *left = merges[i][0], *right = merges[i][1], *both = string("%s %s", left, right);
        json_object_set_new(entries, string("%s%s", left, right), json_integer(id++));
        json_array_append_new(list, form == MERGES_AS_PAIRS ? json_pack("[ss]", left, right) : json_string(both));
        lines = string("%s%s\r\n", lines, both);
    }
    for (int i = 0; i < COUNT_OF(added) - (with_images ? 0 : 3); i++, id++) {
        json_array_append_new(tokens, json_pack("{sssi}", "content", added[i], "id", id));
        json_object_set_new(by_text, added[i], json_integer(id));
    }
    json_t *whole = json_load_file("tests/fixture/model/tokenizer.json", 0, NULL); /* for Qwen2's stages */
    json_object_update_new(whole,
                           json_pack("{s{soso}so}", "model", "vocab", entries, "merges", list, "added_tokens", tokens));
    write_text(string("%s/tokenizer_config.json", folder), "{\"model_max_length\": 1000000000000000019884624838656}");
    if (form == VOCAB_AND_MERGES) {
        write_text(string("%s/merges.txt", folder), lines);
        json_dump_file(entries, string("%s/vocab.json", folder), 0);
        json_dump_file(by_text, string("%s/added_tokens.json", folder), 0);
    } else {
        json_dump_file(whole, string("%s/tokenizer.json", folder), 0);
    }
    json_decref(whole);
    json_decref(by_text);
    return folder;
}

static void add_token(json_t *tokens, const char *content) {
    json_t *last = json_array_get(tokens, json_array_size(tokens) - 1);
    json_array_append_new(
        tokens, json_pack("{sssI}", "content", content, "id", json_integer_value(json_member(last, "id")) + 1));
}

const Tokenizer *test_tokenizer(void) {
    static const char *const of_other_templates[] = {
        "<|begin_of_text|>",  "<|start_header_id|>",       "<|end_header_id|>", "<|eot_id|>",
        "<end_of_utterance>", "<fake_token_around_image>", "<global-img>",      "<image>"};
    static Tokenizer *tokenizer;
    if (tokenizer) return tokenizer;
    const char *folder = write_tokenizer(MERGES_AS_PAIRS, true), *path = string("%s/tokenizer.json", folder);
    json_t *whole = json_load_file(path, 0, NULL), *tokens = json_member(whole, "added_tokens");
    for (int i = 0; i < COUNT_OF(of_other_templates); i++) add_token(tokens, of_other_templates[i]);
    for (int i = 0; i < 9; i++) add_token(tokens, string("<row_%d_col_%d>", i / 3 + 1, i % 3 + 1));
    json_dump_file(whole, path, 0);
    json_decref(whole);
    Error err;
    tokenizer = tokenizer_open(folder, &err);
    assert_ok(tokenizer, err);
    return tokenizer;
}

uint8_t *plain(Size size, uint8_t grey, uint8_t alpha) {
    uint8_t *rgba = kept(NEW(uint8_t, 4 * size.width * size.height));
    for (int64_t i = 0; i < 4 * size.width * size.height; i++) rgba[i] = i % 4 == 3 ? alpha : grey;
    return rgba;
}

uint8_t *noise(Size size, uint64_t seed) {
    uint8_t *rgba = plain(size, 0, 255);
    for (int64_t i = 0; i < 4 * size.width * size.height; i++) rgba[i] |= (uint8_t)random_key(seed, i);
    return rgba;
}

Text as_exif(int orientation) {
    Text text = {0}, fixed = BYTES("Exif\0\0MM\0*\0\0\0\10\0\1\1\22\0\3\0\0\0\1\0?\0\0\0\0\0\0");
    text_append(&text, fixed.data, fixed.size);
    *(char *)memchr(text.data, '?', text.size) = (char)orientation;
    return kept_text(text);
}

static void collect_png(png_structp png, png_bytep bytes, size_t size) {
    text_append(png_get_io_ptr(png), bytes, size);
}

static Text encode_png(const uint8_t *pixels, Size size, bool grey16, int orientation) {
    Text file = {0}, tags = as_exif(orientation);
    png_structp png = png_create_write_struct(PNG_LIBPNG_VER_STRING, NULL, NULL, NULL);
    png_infop info = png_create_info_struct(png);
    png_set_write_fn(png, &file, collect_png, NULL);
    png_set_IHDR(png, info, size.width, size.height, grey16 ? 16 : 8,
                 grey16 ? PNG_COLOR_TYPE_GRAY : PNG_COLOR_TYPE_RGBA, PNG_INTERLACE_NONE, 0, 0);
    png_write_info(png, info);
    if (orientation) png_write_chunk(png, (png_const_bytep) "eXIf", (png_const_bytep)tags.data + 6, tags.size - 6);
    for (int64_t y = 0; y < size.height; y++) png_write_row(png, pixels + y * size.width * (grey16 ? 2 : 4));
    png_write_end(png, NULL);
    png_destroy_write_struct(&png, &info);
    return kept_text(file);
}

Text as_png(const uint8_t *rgba, Size size, int orientation) { return encode_png(rgba, size, false, orientation); }

Text as_grey16_png(uint16_t value, Size size) {
    uint8_t *pixels = plain(size, 0, 0);
    for (int64_t i = 0; i < 2 * size.width * size.height; i++) pixels[i] = i % 2 ? value : value >> 8;
    return encode_png(pixels, size, true, 0);
}

static Text encode_jpeg(const uint8_t *rgba, Size size, int orientation, bool progressive) {
    struct jpeg_error_mgr errors;
    struct jpeg_compress_struct jpeg = {.err = jpeg_std_error(&errors)};
    uint8_t *bytes = NULL;
    unsigned long length = 0;
    jpeg_create_compress(&jpeg);
    jpeg_mem_dest(&jpeg, &bytes, &length);
    jpeg.image_width = size.width;
    jpeg.image_height = size.height;
    jpeg.input_components = 4;
    jpeg.in_color_space = JCS_EXT_RGBX;
    jpeg_set_defaults(&jpeg);
    if (progressive) jpeg_simple_progression(&jpeg);
    jpeg_start_compress(&jpeg, TRUE);
    Text tags = as_exif(orientation);
    if (orientation) jpeg_write_marker(&jpeg, JPEG_APP0 + 1, (uint8_t *)tags.data, tags.size);
    for (uint8_t *row = (uint8_t *)rgba; jpeg.next_scanline < jpeg.image_height; row += 4 * size.width)
        jpeg_write_scanlines(&jpeg, &row, 1);
    jpeg_finish_compress(&jpeg);
    jpeg_destroy_compress(&jpeg);
    return kept_text((Text){.data = (char *)bytes, .size = length});
}

Text as_jpeg(const uint8_t *rgba, Size size, int orientation) { return encode_jpeg(rgba, size, orientation, false); }
Text as_progressive_jpeg(const uint8_t *rgba, Size size) { return encode_jpeg(rgba, size, 0, true); }

Text with_app1(Text jpeg, Text segment) {
    Text file = {0};
    text_append(&file, (uint8_t[]){0xff, 0xd8, 0xff, 0xe1, (segment.size + 2) >> 8, segment.size + 2}, 6);
    text_append(&file, segment.data, segment.size);
    text_append(&file, jpeg.data + 2, jpeg.size - 2);
    return kept_text(file);
}

int64_t last_scan(Text jpeg) {
    int64_t at = jpeg.size - 2;
    while (memcmp(jpeg.data + at, "\xff\xda", 2) != 0) at--;
    return at;
}

Text as_webp(const uint8_t *rgba, Size size) {
    uint8_t *bytes;
    int64_t length = WebPEncodeLosslessRGBA(rgba, size.width, size.height, 4 * size.width, &bytes);
    return kept_text((Text){.data = (char *)bytes, .size = length});
}

Text as_bmp(Size size, int bits, int compression, Text tables, Text pixels) {
    int32_t header[13] = {
        54 + tables.size + pixels.size, 0, 54 + tables.size, 40, size.width, size.height, bits << 16 | 1, compression};
    Text file = {0};
    text_append(&file, "BM", 2);
    text_append(&file, header, sizeof header);
    text_append(&file, tables.data, tables.size);
    text_append(&file, pixels.data, pixels.size);
    return kept_text(file);
}

static int collect_gif(GifFileType *gif, const GifByteType *bytes, int size) {
    text_append(gif->UserData, bytes, size);
    return size;
}

Text as_gif(Size size, int frames) {
    Text file = {0};
    GifColorType greys[256];
    for (int i = 0; i < 256; i++) greys[i] = (GifColorType){i, i, i};
    GifFileType *gif = EGifOpen(&file, collect_gif, NULL);
    EGifPutScreenDesc(gif, size.width, size.height, 8, 0, &(ColorMapObject){256, 8, false, greys});
    for (int frame = 0; frame < frames; frame++) {
        EGifPutImageDesc(gif, 0, 0, size.width, size.height, false, NULL);
        for (int64_t i = 0; i < size.width * size.height; i++) EGifPutPixel(gif, frame);
    }
    EGifCloseFile(gif, NULL);
    return kept_text(file);
}

static void put_unit(Text *text, int32_t unit, bool big_endian) {
    char *bytes = text_extend(text, 2);
    bytes[big_endian ? 1 : 0] = (char)unit;
    bytes[big_endian ? 0 : 1] = (char)(unit >> 8);
}

Text as_utf16(const char *utf8, bool big_endian) {
    Text text = {0};
    put_unit(&text, 0xfeff, big_endian);
    for (int32_t c; *utf8;) {
        utf8 += utf8proc_iterate((const uint8_t *)utf8, -1, &c);
        if (c > 0xffff) put_unit(&text, 0xd800 | (c - 0x10000) >> 10, big_endian);
        put_unit(&text, c > 0xffff ? 0xdc00 | (c & 0x3ff) : c, big_endian);
    }
    return kept_text(text);
}

const char *write_bytes(const char *path, Text bytes) {
    Error err;
    File file;
    assert_ok(folder_create(path_parent(path).text, &err) && file_create(&file, path, &err) &&
                  file_write_at(&file, bytes.data, bytes.size, 0, &err),
              err);
    file_close(&file);
    return path;
}

const char *write_picture(Size size) { return write_bytes(fresh_path("picture.png"), as_png(noise(size, 1), size, 0)); }

const ChatFormat *chat_named(const char *name) {
    static const struct {
        const char *name;
        const ChatFormat *format;
    } formats[] = {{"internvl", &INTERNVL_CHAT},
                   {"qwen", &QWEN_CHAT},
                   {"chatml", &CHATML},
                   {"llama3", &LLAMA3_CHAT},
                   {"smolvlm", &SMOLVLM_CHAT}};
    for (int i = 0; i < COUNT_OF(formats); i++)
        if (strcmp(name, formats[i].name) == 0) return formats[i].format;
    fail_msg("no chat format is named %s", name);
    return NULL;
}

DataOptions test_options(void) {
    return (DataOptions){.force_image_size = 8,
                         .min_dynamic_patch = 1,
                         .max_dynamic_patch = 6,
                         .min_num_frame = 3,
                         .max_num_frame = 3,
                         .dynamic_image_size = true,
                         .use_thumbnail = true,
                         .max_seq_length = 4096,
                         .max_packed_tokens = 4096,
                         .num_images_expected = 40,
                         .max_bad_samples = 1e6,
                         .seed = 1,
                         .dataloader_num_workers = 1,
                         .index_cache = "none",
                         .chat = chat_named("internvl"),
                         .image = {.tiling = TILING_BY_ASPECT, .filter = FILTER_BICUBIC, .tile_tokens = 2}};
}

const char *double_quoted(const char *text) {
    char *copy = (char *)string("%s", text);
    for (char *at = strchr(copy, '\''); at; at = strchr(at, '\'')) *at = '"';
    return copy;
}

void use_records(DataOptions *options, const char *records) {
    options->dataset = (Strings){kept(NEW(char *, 1)), 1};
    Text text = {.data = (char *)double_quoted(records), .size = strlen(records)};
    options->dataset.items[0] = (char *)write_bytes(fresh_path("records.jsonl"), text);
}

Dataset *open_dataset(const DataOptions *options) {
    Error err;
    Dataset *dataset = dataset_open(options, test_tokenizer(), NULL, &err);
    assert_ok(dataset, err);
    return dataset;
}

const char *refusal(const DataOptions *options) {
    Error err;
    assert_null(dataset_open(options, test_tokenizer(), NULL, &err));
    return string("%s", err.text);
}

static void shorten(char *text, const char *from, const char *to, char mark) {
    for (char *start = strstr(text, from); start; start = strstr(start, from)) {
        const char *end = strstr(start, to);
        if (!end) return;
        *start = mark;
        memmove(start + 1, end + strlen(to), strlen(end + strlen(to)) + 1);
    }
}

const char *spelled(const Pack *pack) {
    Text text = {0};
    for (int32_t row = 0; row < pack->rows; row++) {
        bool labelled = pack->labels[row] != NO_LABEL;
        if (labelled) assert_int_equal(pack->labels[row], pack->tokens[row]);
        if (labelled && (row == 0 || pack->labels[row - 1] == NO_LABEL)) text_printf(&text, "[");
        tokenizer_decode(test_tokenizer(), pack->tokens[row], &text);
        if (labelled && (row + 1 == pack->rows || pack->labels[row + 1] == NO_LABEL)) text_printf(&text, "]");
    }
    char *words = kept(text.data);
    shorten(words, "<IMG_CONTEXT>", "><IMG_CONTEXT>", '#');
    shorten(words, "你是书生", "模型。", 'D');
    shorten(words, "<|im_start", "|>", '{');
    shorten(words, "<|im_end", "|>", '}');
    return words;
}

const char *outcome(DataOptions options, const char *record) {
    const char *usable =
        options.pairs ? "{'system': 'S', 'prompt': '', 'chosen': '', 'rejected': '.'}" : "{'text': 'usable'}";
    use_records(&options, string("%s\n%s", record, usable));
    Dataset *dataset = open_dataset(&options);
    json_t *skipped = json_loads(dataset_bad_samples(dataset)->jsonl.data, 0, NULL);
    Pack pack;
    Error err;
    assert_ok(dataset_load(dataset, 0, &pack, &err), err);
    const char *result = skipped ? string("bad: %s", json_member_string(skipped, "reason", "")) : spelled(&pack);
    pack_free(&pack);
    json_decref(skipped);
    dataset_close(dataset);
    return result;
}
