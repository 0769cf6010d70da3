#include "tests/support/training.h"

#include <math.h>

#include "base/memory.h"

#define VISION(settings)                                                                                               \
    "'vision_config': {'hidden_size': 32, 'num_attention_heads': 2, 'num_hidden_layers': 3, 'intermediate_size': 24, " \
    "'image_size': 56, 'patch_size': 14, 'initializer_factor': 0.5, " settings "}"
#define SMALL_VIT VISION("'norm_type': 'layer_norm', 'qkv_bias': true, 'qk_normalization': false")
#define LARGE_VIT VISION("'norm_type': 'rms_norm', 'qkv_bias': false, 'qk_normalization': true")
#define TEXT                                                                                                           \
    "'hidden_size': 24, 'num_hidden_layers': 2, 'num_attention_heads': 4, 'num_key_value_heads': 2, 'head_dim': 10, "  \
    "'intermediate_size': 20, 'vocab_size': 411, 'initializer_range': 0.2"
#define CHAT(vision, text) "{'model_type': 'internvl_chat', " vision ", 'llm_config': {" TEXT ", " text "}}"

const char QWEN2_WITH_LARGE_VIT[] = CHAT(LARGE_VIT, "'model_type': 'qwen2'");
const char QWEN3_TIED[] = CHAT(SMALL_VIT, "'model_type': 'qwen3', 'tie_word_embeddings': true");
const char MOE_CHOOSING_ALL[] = CHAT(
    SMALL_VIT, "'model_type': 'qwen3_moe', 'num_experts': 3, 'num_experts_per_tok': 3, 'moe_intermediate_size': 12");
const char TEXT_ONLY[] = "{'model_type': 'qwen3', " TEXT "}";

const char SMALLEST[] =
    "{'model_type': 'internvl_chat', 'vision_config': {'hidden_size': 8, 'num_attention_heads': 1, "
    "'num_hidden_layers': 2, 'intermediate_size': 8, 'image_size': 56, 'patch_size': 14}, "
    "'llm_config': {'model_type': 'qwen3_moe', 'hidden_size': 8, 'num_hidden_layers': 1, 'num_attention_heads': 1, "
    "'intermediate_size': 8, 'vocab_size': 411, 'num_experts': 2, 'num_experts_per_tok': 2, "
    "'moe_intermediate_size': 8, 'initializer_range': 0.2}}";

static const char *command_for(const char *fixture, int ranks, const char *output, const char *flags) {
    return string("%s train %s/flags.json --device cpu --per_device_train_batch_size %d --save_strategy no "
                  "--output_dir %s %s",
                  lockstep(ranks), fixture, (int)ceil_div(6, ranks), output, flags);
}

const char *fixture_command(int ranks, const char *output, const char *flags) {
    return command_for(FIXTURE, ranks, output, flags);
}

const char *gradients_of(const char *output) { return string("%s.gradients", output); }

const char *train_on(const char *fixture, int ranks, const char *flags) {
    const char *output = fresh_path("out");
    run(0, "%s --dump_grads %s", command_for(fixture, ranks, output, flags), gradients_of(output));
    return output;
}

const char *train_fixture(int ranks, const char *flags) { return train_on(FIXTURE, ranks, flags); }

const char *random_model(const char *config, const char *flags) {
    const char *source = fresh_path("config"), *model = fresh_path("model");
    char *json = (char *)string("%s", config);
    for (char *c = json; *c; c++)
        if (*c == '\'') *c = '"';
    write_text(string("%s/config.json", source), json);
    write_text(string("%s/tokenizer.json", source), read_text(FIXTURE "/model/tokenizer.json"));
    run(0, "%s init --model_name_or_path %s --output_dir %s %s", lockstep(1), source, model, flags);
    return model;
}

const char *text_records(void) {
    const char *path = fresh_path("text.jsonl");
    run(0, "grep -F '\"image\": []' " FIXTURE "/train.jsonl > %s", path);
    const char *meta = fresh_path("meta.json");
    write_text(meta, string("{\"text\": {\"root\": \"\", \"annotation\": \"%s\", \"repeat_time\": 1}}", path));
    return meta;
}

static json_t *kept(json_t *value) {
    static json_t *all;
    if (!all) all = json_array();
    assert_non_null(value);
    json_array_append_new(all, value);
    return value;
}

json_t *read_json(const char *path) { return kept(json_loads(read_text(path), 0, NULL)); }

json_t *plan_json(const char *flags) {
    const char *printed = fresh_path("plan.json");
    run(0, "%s plan %s --json > %s", lockstep(1), flags, printed);
    return read_json(printed);
}

int logged_steps(const char *output) {
    int lines = 0;
    if (!path_exists(string("%s/metrics.jsonl", output))) return 0;
    for (const char *c = read_text(string("%s/metrics.jsonl", output)); *c; c++) lines += *c == '\n';
    return lines;
}

double metric(const char *output, int step, const char *name) {
    for (const char *line = read_text(string("%s/metrics.jsonl", output)); *line; line = strchr(line, '\n') + 1) {
        json_t *logged = kept(json_loads(line, JSON_DISABLE_EOF_CHECK, NULL));
        if (json_integer_value(json_member(logged, "step")) == step)
            return json_is_number(json_member(logged, name)) ? json_number_value(json_member(logged, name)) : NAN;
    }
    fail_msg("step %d is not in %s", step, output);
}

TensorFiles open_tensors(const char *path) {
    TensorFiles files = {0};
    Error err;
    const char *stem = path_exists(string("%s/adapter_config.json", path)) ? "adapter_model" : "model";
    assert_ok(path_is_folder(path) ? tensor_files_add_folder(&files, path, stem, &err)
                                   : tensor_files_add(&files, path, &err),
              err);
    return files;
}

float *tensor_values(TensorFiles *files, const StoredTensor *tensor) {
    Error err;
    float *values = NEW(float, shape_elements(tensor->shape));
    assert_ok(tensor_read(files, tensor, 0, shape_elements(tensor->shape), TYPE_F32, values, &err), err);
    return values;
}

const char *rewritten_model(const char *model, Rewrite *rewrite, const void *context) {
    const char *folder = fresh_path("model");
    run(0, "cp -r %s %s", model, folder);
    TensorFiles files = open_tensors(model);
    TensorHeader header = {0};
    Text values = {0}, file = {0};
    for (const StoredTensor *t = files.tensors; t < files.tensors + files.count; t++) {
        float *tensor = tensor_values(&files, t);
        rewrite(&header, t, tensor, context);
        text_append(&values, tensor, shape_elements(t->shape) * (int64_t)sizeof(float));
        free(tensor);
    }
    tensor_header_finish(&header, &file);
    text_append(&file, values.data, values.size);
    Error err;
    assert_ok(file_write_all(string("%s/model.safetensors", folder), file.data, file.size, &err), err);
    free(file.data);
    free(values.data);
    tensor_files_close(&files);
    return folder;
}

/* The squared distance of a tensor from its namesake in `other`, or from zero. */
static double squared_distance(TensorFiles *files, const StoredTensor *tensor, TensorFiles *other) {
    const StoredTensor *namesake = other ? tensor_find(other, tensor->name) : NULL;
    if (other && !(namesake && shapes_equal(namesake->shape, tensor->shape)))
        fail_msg("%s is missing or misshapen", tensor->name);
    float *a = tensor_values(files, tensor), *b = other ? tensor_values(other, namesake) : NULL;
    double sum = 0;
    for (int64_t i = 0; i < shape_elements(tensor->shape); i++) sum += pow((double)a[i] - (b ? b[i] : 0), 2);
    free(a);
    free(b);
    return sum;
}

double worst_error(const char *got_path, const char *want_path, const char *origin_path) {
    TensorFiles got = open_tensors(got_path), want = open_tensors(want_path), origin = {0};
    if (origin_path) origin = open_tensors(origin_path);
    double *sizes = NEW(double, want.count), total = 0, elements = 0, worst = 0;
    assert_true(want.count > 0);
    for (int64_t i = 0; i < want.count; i++) {
        total += sizes[i] = squared_distance(&want, &want.tensors[i], origin_path ? &origin : NULL);
        elements += (double)shape_elements(want.tensors[i].shape);
    }
    for (int64_t i = 0; i < want.count; i++) {
        double floor = 0.01 * total * (double)shape_elements(want.tensors[i].shape) / elements;
        double error = sqrt(squared_distance(&want, &want.tensors[i], &got) / fmax(sizes[i], floor));
        if (isnan(error) || error > worst) worst = error;
    }
    free(sizes);
    tensor_files_close(&got);
    tensor_files_close(&want);
    tensor_files_close(&origin);
    return worst;
}

void assert_same_file(const char *a, const char *b) {
    uint64_t first, second;
    Error err;
    assert_ok(file_checksum(a, &first, &err) && file_checksum(b, &second, &err), err);
    if (first != second) fail_msg("%s and %s differ", a, b);
}

void assert_matches(const char *output, const char *reference, const char *origin) {
    const json_t *steps = json_member(read_json(string("%s/expected.json", reference)), "steps");
    assert_int_equal(logged_steps(output), json_array_size(steps));
    for (int step = 1; step <= logged_steps(output); step++) {
        const char *names[] = {"loss", "grad_norm", "learning_rate"};
        const double tolerances[] = {2e-6, 1e-5, 1e-8};
        for (int i = 0; i < COUNT_OF(names); i++) {
            double want = json_number_value(json_member(json_array_get(steps, step - 1), names[i]));
            assert_near(metric(output, step, names[i]), want, tolerances[i] * want);
        }
    }
    assert_near(worst_error(gradients_of(output), string("%s/grads.safetensors", reference), NULL), 0, 2e-5);
    assert_near(worst_error(output, string("%s/final.safetensors", reference), origin), 0, 1e-3);
}

void assert_matches_fixture(const char *output) { assert_matches(output, FIXTURE, FIXTURE "/model"); }

void assert_pairs_match_trl(const char *family, const char *loss, int ranks, const char *flags) {
    const char *fixture = string(FIXTURE "/%s", family);
    const char *output =
        train_on(fixture, ranks,
                 string("--dataset %s/pairs.jsonl --tuner_type lora --adapters %s/lora --max_steps 1 %s %s", fixture,
                        fixture, loss, flags));
    json_t *expected = json_member(json_member(read_json(FIXTURE "/pairs.json"), family), loss), *value;
    assert_true(json_object_size(expected) > 2);
    const char *name;
    json_object_foreach(expected, name, value) {
        double want = json_number_value(value);
        assert_near(metric(output, 1, name), want, 2e-5 * fmax(fabs(want), 1));
    }
}

const char *two_short_records(void) {
    const char *records = fresh_path("records.jsonl");
    const char *record = "{\"conversations\": [{\"from\": \"system\", \"value\": \"\"}, "
                         "{\"from\": \"human\", \"value\": \"a\"}, {\"from\": \"gpt\", \"value\": \"b\"}]}\n";
    write_text(records, string("%s%s", record, record));
    return records;
}
