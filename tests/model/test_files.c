/* Model folders in and out: every layout, every tensor accounted for, and clear refusals. */
#include <math.h>

#include "base/memory.h"
#include "model/families/families.h"
#include "model/files/weights.h"
#include "model/network.h"
#include "tests/support/training.h"

static const char *copy_of(const char *model) {
    const char *copy = fresh_path("model");
    run(0, "cp -r %s %s", model, copy);
    return copy;
}

/* The fixture's model with its tensors in another naming, divided among two files. */
static const char *renamed_fixture(Naming naming) {
    const char *folder = copy_of(FIXTURE "/model"), *names[] = {"a.safetensors", "b.safetensors"};
    Parameters from, to;
    WeightSource source = {.model = open_tensors(FIXTURE "/model")};
    Error err;
    Config *config = config_read(folder, &err);
    assert_ok(config && path_remove(string("%s/model.safetensors", folder), &err), err);
    Network usual = network_declare(&from, config, &(ParameterOptions){.image_size = 56});
    Network renamed = network_declare(&to, config, &(ParameterOptions){.naming = naming, .image_size = 56});
    json_t *map = json_object();
    for (int half = 0; half < 2; half++) {
        int buffers[32], count = 0;
        for (int b = half; b < to.n_buffers; b += 2) buffers[count++] = b;
        WeightFile file;
        assert_ok(weight_file_create(&file, &to, string("%s/%s", folder, names[half]), buffers, count, (Copied){0},
                                     FILE_OF_MODEL, TYPE_BF16, &err),
                  err);
        for (int *b = buffers; b < buffers + count; b++) {
            Range all = {0, to.buffers[*b].size};
            uint16_t *values = NEW(uint16_t, all.end);
            assert_ok(weights_read(&from, &source, *b, all, TYPE_BF16, values, &err) &&
                          weight_file_write(&file, &to, *b, all, values, &err),
                      err);
            for (int64_t i = to.info[*b].tensors.first; i < to.info[*b].tensors.end; i++)
                json_object_set_new(map, to.tensors[i].name, json_string(names[half]));
            free(values);
        }
        assert_ok(weight_file_finish(&file, &err), err);
    }
    json_t *index = json_pack("{so}", "weight_map", map);
    assert_ok(json_write(string("%s/model.safetensors.index.json", folder), index, &err), err);
    json_decref(index);
    network_free(&usual);
    network_free(&renamed);
    parameters_free(&from);
    parameters_free(&to);
    weight_source_close(&source);
    config_free(config);
    return folder;
}

static void assert_same_tensors(const char *a, const char *b) {
    assert_near(worst_error(a, b, NULL), 0, 0);
    assert_near(worst_error(b, a, NULL), 0, 0);
}

static void fused_experts_and_memory_names_train_alike(void **state) {
    (void)state;
    const char *model = renamed_fixture((Naming){.memory_names = true, .fused_experts = true});
    TensorFiles fused = open_tensors(model), separate = open_tensors(FIXTURE "/model");
    float *all = tensor_values(&fused, tensor_find(&fused, "model.language_model.layers.2.mlp.experts.gate_up_proj"));
    float *up =
        tensor_values(&separate, tensor_find(&separate, "language_model.model.layers.2.mlp.experts.4.up_proj.weight"));
    assert_memory_equal(all + (4 * 2 + 1) * 24 * 40, up, sizeof(float[24][40]));
    free(all);
    free(up);
    tensor_files_close(&fused);
    tensor_files_close(&separate);
    const char *output = train_fixture(2, string("--model_name_or_path %s --expert_parallel_size 2", model));
    assert_near(metric(output, 4, "loss"), metric(train_fixture(1, ""), 4, "loss"), 1e-5);
}

static void loading_then_saving_gives_the_same_tensors(void **state) {
    (void)state;
    const char *models[] = {FIXTURE "/model", renamed_fixture((Naming){.memory_names = true, .fused_experts = true}),
                            random_model(QWEN3_TIED, "--bf16 True")};
    const char *layouts[] = {"--expert_parallel_size 3", "--chunk_rows 1 --freeze_llm True", "--zero_stage 0"};
    for (int i = 0; i < COUNT_OF(models); i++)
        assert_same_tensors(
            models[i], train_fixture(3, string("--model_name_or_path %s --bf16 True --learning_rate 0 --max_steps 1 %s",
                                               models[i], layouts[i])));
}

static void a_plain_qwen_model_trains(void **state) {
    (void)state;
    const char *model = random_model(TEXT_ONLY, "");
    const char *output = train_fixture(2, string("--model_name_or_path %s --meta_path %s", model, text_records()));
    assert_true(metric(output, 4, "loss") < metric(output, 1, "loss"));
    TensorFiles files = open_tensors(output);
    assert_non_null(tensor_find(&files, "model.layers.1.self_attn.q_norm.weight"));
    assert_non_null(tensor_find(&files, "lm_head.weight"));
    tensor_files_close(&files);
}

static void the_saved_config_is_in_the_old_spelling_with_the_new_size(void **state) {
    (void)state;
    const char *output = train_fixture(1, "--force_image_size 84 --max_steps 1");
    json_t *config = read_json(string("%s/config.json", output)), *text = json_member(config, "text_config");
    assert_int_equal(json_integer_value(json_member(text, "num_experts")), 6);
    assert_near(json_number_value(json_member(text, "rope_theta")), 1e6, 0);
    assert_null(json_member(text, "rope_parameters"));
    assert_string_equal(json_member_string(config, "torch_dtype", ""), "float32");
    assert_int_equal(json_integer_value(json_member(config, "image_seq_length")), 9);
    const char *again = train_fixture(1, string("--force_image_size 84 --max_steps 1 --model_name_or_path %s", output));
    assert_near(metric(again, 1, "loss"), metric(output, 1, "loss"), 0); /* step 1 has rate 0 */
}

/* The numbers are those of torch.nn.functional.interpolate(mode="bicubic") on (1, 2, 4, 8, 16, 32). */
static void positions_are_resampled_as_in_pytorch(void **state) {
    (void)state;
    const char *folder = random_model(QWEN3_TIED, "--force_image_size 84");
    WeightSource source = {.model = open_tensors(folder)};
    float table[37][32] = {{0}}, resampled[17][32];
    for (int patch = 0; patch < 36; patch++) {
        table[1 + patch][0] = (float)(1 << patch % 6);
        table[1 + patch][1] = (float)(1 << patch / 6);
    }
    table[0][0] = 0.1f;
    File file;
    Parameters p;
    Error err;
    Config *config = config_read(folder, &err);
    assert_ok(config && file_open(&file, source.model.paths[0], &err), err);
    int64_t size = file.size;
    file_close(&file);
    assert_ok(file_continue(&file, source.model.paths[0], size, &err), err);
    assert_ok(file_write_at(&file, table, sizeof table,
                            tensor_find(&source.model, "vision_model.embeddings.position_embedding")->offset, &err),
              err);
    file_close(&file);
    Network network = network_declare(&p, config, &(ParameterOptions){.image_size = 56});
    ParamArray array = p.arrays[network.patches.positions];
    assert_ok(weights_read(&p, &source, array.buffer, (Range){array.offset, array.offset + array.size}, TYPE_F32,
                           resampled, &err),
              err);
    const float want[] = {1.15625f, 3.16015625f, 9.671875f, 28.65625f};
    for (int patch = 0; patch < 16; patch++) {
        assert_near(resampled[1 + patch][0], bf16_to_float(float_to_bf16(want[patch % 4])), 0);
        assert_near(resampled[1 + patch][1], bf16_to_float(float_to_bf16(want[patch / 4])), 0);
    }
    assert_near(resampled[0][0], 0.1f, 0);
    network_free(&network);
    parameters_free(&p);
    weight_source_close(&source);
    config_free(config);
}

/* Each is a shell command, run in a copy of the fixture's model, and a part of the one message that it must cause. */
static const char *const damages[][2] = {
    {"sed -i 's/\\(tie_word_embeddings\": \\)false/\\1true/' config.json",
     "lm_head.weight differs from the token table"},
    {"sed -i 's/experts.5.up_proj/experts.5.uq_proj/' model.safetensors", "experts.5.up_proj.weight is missing"},
    {"sed -i 's/\"num_hidden_layers\": 3/\"num_hidden_layers\": 2/' config.json",
     "layers.2.input_layernorm.weight has no place"},
    {"sed -i 's/\"moe_intermediate_size\": 24/\"moe_intermediate_size\": 16/' config.json",
     "has shape [24, 40], but the config gives [16, 40]"},
    {"truncate -s -10 model.safetensors", "model.safetensors: tensor vision_tower"},
    {"truncate -s 100 model.safetensors", "no whole safetensors header"},
    {"echo version https://git-lfs > model.safetensors", "git lfs pull"},
    {"sed -i '0,/\"BF16\"/s//\"I16\" /' model.safetensors", "type 'I16'"},
    {"rm model.safetensors", "lockstep init"},
    {"mv model.safetensors ..; echo '{\"weight_map\": {\"a\": \"../model.safetensors\"}}' > "
     "model.safetensors.index.json",
     "plain file name"},
    {"rm model.safetensors; echo '{\"weight_map\": {}}' > model.safetensors.index.json", "names no file"},
    {"sed -i 's/qwen3_moe/gemma3_text/' config.json", "text_config.model_type is \"gemma3_text\""},
    {"sed -i 's/\"head_dim\": 64/\"head_dim\": -1/' config.json", "text_config.head_dim is -1"},
    {"sed -i 's/\"num_experts_per_tok\": 2/\"num_experts_per_tok\": 7/' config.json", "from 1 to 6"},
    {"sed -i 's/\"rope_type\": \"default\"/\"rope_type\": \"yarn\"/' config.json",
     "rope_parameters.rope_type is \"yarn\""},
    {"sed -i 's/\"vocab_size\": 411/\"vocab_size\": 411,,/' config.json", "config.json:"},
    {"rm tokenizer.json", "tokenizer"},
};

static void a_bad_model_is_refused_by_name(void **state) {
    (void)state;
    for (int i = 0; i < COUNT_OF(damages); i++) {
        const char *model = copy_of(FIXTURE "/model"), *output = fresh_path("out");
        run(0, "cd %s && %s", model, damages[i][0]);
        Process refused = run(2, "%s", fixture_command(i ? 1 : 2, output, string("--model_name_or_path %s", model)));
        assert_contains(refused.err, damages[i][1]);
        assert_null(strstr(strstr(refused.err, "lockstep: ") + 1, "lockstep: "));
        assert_false(path_exists(output));
    }
}

static void flags_that_do_not_suit_the_model_are_refused(void **state) {
    (void)state;
    static const char *const refusals[][2] = {
        {"--force_image_size 70", "multiple of 28"},
        {"--vision_select_layer -4", "2 vision layers"},
        {"--down_sample_ratio 0.25", "--down_sample_ratio"},
        {"--freeze_llm True --freeze_mlp True --freeze_backbone True", "every part of the model is frozen"},
        {"--tuner_type lora --target_modules nothing", "no module"},
        {"--memory_limit 15MiB --grad_checkpoint False", "--grad_checkpoint True"},
        {"--memory_limit 1MB", "No single setting"},
    };
    for (int i = 0; i < COUNT_OF(refusals); i++)
        assert_contains(run(2, "%s", fixture_command(1, fresh_path("out"), refusals[i][0])).err, refusals[i][1]);
    assert_contains(
        run(2, "%s init --model_name_or_path " FIXTURE "/model --output_dir %s", lockstep(1), copy_of(FIXTURE "/model"))
            .err,
        "already holds");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(fused_experts_and_memory_names_train_alike),
        cmocka_unit_test(loading_then_saving_gives_the_same_tensors),
        cmocka_unit_test(a_plain_qwen_model_trains),
        cmocka_unit_test(the_saved_config_is_in_the_old_spelling_with_the_new_size),
        cmocka_unit_test(positions_are_resampled_as_in_pytorch),
        cmocka_unit_test(a_bad_model_is_refused_by_name),
        cmocka_unit_test(flags_that_do_not_suit_the_model_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
