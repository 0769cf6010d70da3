/* What the families' files may say, which flags suit them, and how the template is chosen. */
#include "model/families/common.h"
#include "model/families/families.h"
#include "tests/support/training.h"

static Error err;

/* A copy of a fixture's model, after a shell command has run in it. */
static const char *edited(const char *fixture, const char *command) {
    const char *copy = fresh_path("model");
    run(0, "cp -r %s/model %s && cd %s && %s", fixture, copy, copy, command);
    return copy;
}

/* The same, with members merged into one of its files. In `changes`, ' stands for ". */
static const char *changed(const char *fixture, const char *file, const char *changes) {
    const char *model = edited(fixture, "true"), *path = string("%s/%s", model, file);
    char *text = (char *)string("%s", changes);
    for (char *c = text; *c; c++)
        if (*c == '\'') *c = '"';
    json_t *json = path_exists(path) ? json_read_object(path, &err) : json_object();
    json_t *members = json_loads(text, 0, NULL);
    assert_int_equal(json_object_update_recursive(json, members), 0);
    assert_ok(json_write(path, json, &err), err);
    json_decref(members);
    json_decref(json);
    return model;
}

static void what_is_not_implemented_is_refused_by_name(void **state) {
    (void)state;
    static const char *const cases[][4] = {
        {INTERNVL2_5_FIXTURE, "config.json", "{'template': 'internlm2-chat'}", "template is \"internlm2-chat\""},
        {INTERNVL2_5_FIXTURE, "config.json", "{'llm_config': {'model_type': 'llama'}}", "qwen3_moe or internlm2"},
        {INTERNVL2_5_FIXTURE, "config.json", "{'llm_config': {'rope_scaling': {'type': 'linear'}}}", "\"linear\""},
        {LLAMA_FIXTURE, "config.json", "{'attention_bias': true}", "attention_bias is true"},
        {LLAMA_FIXTURE, "config.json", "{'mlp_bias': true}", "mlp_bias is true"},
        {LLAMA_FIXTURE, "config.json", "{'hidden_act': 'gelu'}", "hidden_act is \"gelu\""},
        {LLAMA_FIXTURE, "config.json", "{'rope_scaling': {'type': 'linear', 'factor': 2}}", "type is \"linear\""},
        {LLAMA_FIXTURE, "config.json", "{'rope_scaling': {'factor': 2}}", "rope_scaling.rope_type is missing"},
        {LLAMA_FIXTURE, "config.json", "{'rope_parameters': {'rope_type': 'dynamic'}}", "rope_type is \"dynamic\""},
        {LLAMA_FIXTURE, "config.json", "{'rope_parameters': {'high_freq_factor': 1}}", "high_freq_factor is 1"},
        {LLAMA_FIXTURE, "config.json", "{'partial_rotary_factor': 0.5}", "partial_rotary_factor is 0.5"},
        {LLAMA_FIXTURE, "config.json", "{'is_causal': false}", "is_causal is false"},
        {LLAMA_FIXTURE, "config.json", "{'original_max_position_embeddings': 7}", "embeddings is 7"},
        {LLAMA_FIXTURE, "config.json", "{'pad_token_id': 335}", "pad_token_id is 335"},
        {LLAMA_FIXTURE, "config.json", "{'model_type': 'mistral'}", "llama, idefics3"},
        {SMOLVLM_FIXTURE, "config.json", "{'text_config': {'model_type': 'qwen2'}}", "text_config.model_type"},
        {SMOLVLM_FIXTURE, "config.json", "{'vision_config': {'hidden_act': 'gelu'}}", "vision_config.hidden_act"},
        {GEMMA_FIXTURE, "config.json", "{'text_config': {'attention_bias': true}}", "attention_bias is true"},
        {GEMMA_FIXTURE, "config.json", "{'text_config': {'use_bidirectional_attention': true}}", "attention is true"},
        {GEMMA_FIXTURE, "config.json", "{'text_config': {'attn_logit_softcapping': 50}}", "softcapping is 50"},
        {GEMMA_FIXTURE, "config.json", "{'text_config': {'final_logit_softcapping': 30}}", "softcapping is 30"},
        {GEMMA_FIXTURE, "config.json", "{'text_config': {'hidden_activation': 'silu'}}", "hidden_activation"},
        {GEMMA_FIXTURE, "config.json", "{'text_config': {'layer_types': ['full_attention']}}", "every layer"},
        {GEMMA_FIXTURE, "config.json", "{'text_config': {'layer_types': ['full_attention', 3]}}", "each must be"},
        {GEMMA_FIXTURE, "config.json", "{'text_config': {'rope_scaling': {'type': 'yarn'}}}", "type is \"yarn\""},
        {GEMMA_FIXTURE, "config.json", "{'text_config': {'rope_parameters': {'rope_theta': 5}}}", "must be under"},
        {GEMMA_FIXTURE, "config.json",
         "{'text_config': {'rope_parameters': {'sliding_attention': {'rope_type': 'linear'}}}}",
         "sliding_attention.rope_type"},
        {GEMMA_FIXTURE, "config.json", "{'vision_config': {'vision_use_head': true}}", "vision_use_head is true"},
        {GEMMA_FIXTURE, "config.json", "{'mm_tokens_per_image': 16}", "mm_tokens_per_image is 16"},
        {GEMMA_FIXTURE, "processor_config.json", "{'image_seq_length': 4}", "image_seq_length is 4"},
        {GEMMA_FIXTURE, "preprocessor_config.json", "{'do_pan_and_scan': true}", "do_pan_and_scan is true"},
        {GEMMA_FIXTURE, "preprocessor_config.json", "{'size': {'width': 96}}", "image_size, 48"},
        {QWEN_VL_FIXTURE, "config.json", "{'text_config': {'attention_bias': true}}", "attention_bias is true"},
        {QWEN_VL_FIXTURE, "config.json", "{'text_config': {'rope_scaling': {'rope_type': 'yarn'}}}", "\"yarn\""},
        {QWEN_VL_FIXTURE, "config.json", "{'text_config': {'rope_parameters': {'mrope_section': [8, 8]}}}", "three"},
        {QWEN_VL_FIXTURE, "config.json", "{'vision_config': {'deepstack_visual_indexes': [1, 0]}}", "rising order"},
        {QWEN_VL_FIXTURE, "config.json", "{'vision_config': {'deepstack_visual_indexes': [3]}}", "of the tower"},
        {QWEN_VL_FIXTURE, "config.json", "{'vision_config': {'deepstack_visual_indexes': [-1]}}", "0 or more"},
        {QWEN_VL_FIXTURE, "config.json", "{'text_config': {'num_hidden_layers': 1}}", "outnumber"},
        {QWEN_VL_FIXTURE, "config.json", "{'vision_config': {'num_position_embeddings': 24}}", "a square"},
        {QWEN_VL_FIXTURE, "config.json", "{'vision_config': {'num_heads': 4}}", "num_heads is 4"},
        {QWEN_VL_FIXTURE, "config.json", "{'vision_config': {'out_hidden_size': 32}}", "out_hidden_size is 32"},
        {QWEN_VL_FIXTURE, "config.json", "{'vision_config': {'hidden_act': 'silu'}}", "vision_config.hidden_act"},
        {QWEN_VL_FIXTURE, "preprocessor_config.json", "{'patch_size': 14}", "patch_size is 14"},
        {QWEN_VL_FIXTURE, "preprocessor_config.json", "{'resample': 2}", "resample is 2"},
        {QWEN_VL_FIXTURE, "preprocessor_config.json", "{'image_mean': null}", "image_mean is missing"},
        {QWEN3_5_FIXTURE, "config.json", "{'text_config': {'attention_bias': true}}", "attention_bias is true"},
        {QWEN3_5_FIXTURE, "config.json", "{'text_config': {'layer_types': ['full_attention']}}", "every layer"},
        {QWEN3_5_FIXTURE, "config.json", "{'text_config': {'layer_types': ['mamba', 'mamba', 'mamba']}}",
         "linear_attention"},
        {QWEN3_5_FIXTURE, "config.json", "{'text_config': {'linear_conv_kernel_dim': 3}}", "kernel_dim is 3"},
        {QWEN3_5_FIXTURE, "config.json", "{'text_config': {'linear_value_head_dim': 64}}", "value_head_dim is 64"},
        {QWEN3_5_FIXTURE, "config.json", "{'text_config': {'linear_num_key_heads': 3}}", "must divide"},
        {QWEN3_5_FIXTURE, "config.json", "{'text_config': {'rope_parameters': {'partial_rotary_factor': 2}}}",
         "even number"},
        {QWEN3_5_FIXTURE, "config.json", "{'text_config': {'rope_parameters': {'rope_type': 'yarn'}}}", "\"yarn\""},
        {SMOLVLM_FIXTURE, "config.json", "{'scale_factor': 4}", "scale_factor is 4"},
        {SMOLVLM_FIXTURE, "preprocessor_config.json", "{'resample': 3}", "preprocessor_config.json: resample is 3"},
        {SMOLVLM_FIXTURE, "preprocessor_config.json", "{'max_image_size': {'longest_edge': 64}}", "image_size, 48"},
        {SMOLVLM_FIXTURE, "processor_config.json", "{'image_processor': {}}", "max_image_size is missing"},
        {SMOLVLM_FIXTURE, "preprocessor_config.json", "{'size': {'longest_edge': null, 'height': 96, 'width': 96}}",
         "size.longest_edge is missing"},
        {SMOLVLM_FIXTURE, "preprocessor_config.json", "{'size': {'longest_edge': 5000}}", "from 1 to 4096"},
        {SMOLVLM_FIXTURE, "preprocessor_config.json", "{'image_std': [1, 0, 1]}", "image_std"},
        {SMOLVLM_FIXTURE, "processor_config.json",
         "{'image_processor': {'max_image_size': {'longest_edge': 48}, 'do_rescale': false}}",
         "processor_config.json: image_processor.do_rescale"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        assert_null(config_read(changed(cases[i][0], cases[i][1], cases[i][2]), &err));
        assert_contains(err.text, cases[i][3]);
    }
}

static void assert_rope_is_saved_in_the_older_spelling(const char *fixture, RopeScaling scaling) {
    const char *folder = edited(fixture, "sed -i 's/\"rope_theta\": /&2/' config.json"); /* so none is a default */
    Config *config = config_read(folder, &err);
    assert_ok(config, err);
    json_t *files = config_files_for_saving(config, folder, (Trained){.dtype = "float32"}, &err);
    assert_ok(json_write(string("%s/config.json", folder), json_member(files, "config.json"), &err), err);
    run(1, "grep rope_parameters %s/config.json", folder);
    Config *again = config_read(folder, &err);
    assert_ok(again, err);
    assert_int_equal(again->text.rope.scaling, scaling);
    assert_memory_equal(&again->text.rope, &config->text.rope, sizeof(RopeConfig));
    assert_memory_equal(&again->text.window_rope, &config->text.window_rope, sizeof(RopeConfig));
    json_decref(files);
    config_free(config);
    config_free(again);
}

static void both_spellings_of_rope_scaling_are_read_and_saved_alike(void **state) {
    (void)state;
    assert_rope_is_saved_in_the_older_spelling(LLAMA_FIXTURE, ROPE_LLAMA3);
    assert_rope_is_saved_in_the_older_spelling(GEMMA_FIXTURE, ROPE_LINEAR);
}

static void the_newer_processor_file_wins(void **state) {
    (void)state;
    const char *newer = "{'image_processor': {'max_image_size': {'longest_edge': 48}, 'do_image_splitting': false, "
                        "'image_mean': [0.25, 0.5, 0.75]}}";
    Config *config = config_read(changed(SMOLVLM_FIXTURE, "processor_config.json", newer), &err);
    assert_ok(config, err);
    assert_true(json_is_false(json_member(config->image_flags, "do_image_splitting")));
    assert_near(config->image.mean[2], 0.75, 0);
    config_free(config);
}

static Process check_data(int status, const char *fixture, const char *flags) {
    return run(status, "%s data %s/flags.json --index_cache none %s", lockstep(1), fixture, flags);
}

static void another_familys_flags_are_refused(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {SMOLVLM_FIXTURE, "--max_dynamic_patch 6"},   {SMOLVLM_FIXTURE, "--drop_path_rate 0.1"},
        {SMOLVLM_FIXTURE, "--force_image_size 96"},   {SMOLVLM_FIXTURE, "--vision_select_layer -2"},
        {SMOLVLM_FIXTURE, "--normalize_type clip"},   {SMOLVLM_FIXTURE, "--down_sample_ratio 0.5"},
        {SMOLVLM_FIXTURE, "--conv_style chatml"},     {FIXTURE, "--image_longest_edge 512"},
        {FIXTURE, "--do_image_splitting False"},      {FIXTURE, "--ps_version v1"},
        {GEMMA_FIXTURE, "--dynamic_image_size True"}, {GEMMA_FIXTURE, "--do_image_splitting False"},
        {QWEN_VL_FIXTURE, "--max_dynamic_patch 6"},   {QWEN_VL_FIXTURE, "--force_image_size 32"},
        {FIXTURE, "--image_max_token_num 64"},        {FIXTURE, "--bbox_format new"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) assert_contains(check_data(2, cases[i][0], cases[i][1]).err, cases[i][1]);
    check_data(0, SMOLVLM_FIXTURE, "--force_image_size 48 --drop_path_rate 0");
    check_data(0, LLAMA_FIXTURE, "--max_dynamic_patch 6 --do_image_splitting False");
}

static void the_tokenizer_chooses_llamas_template(void **state) {
    (void)state;
    assert_contains(check_data(0, LLAMA_FIXTURE, "--show 0").out, "<|start_header_id|>");
    assert_contains(check_data(2, LLAMA_FIXTURE, "--template chatml").err, "lacks <|im_start|>");
    const char *chatml = edited(LLAMA_FIXTURE, "sed -i 's/start_header_id/im_start/; s/eot_id/im_end/' tokenizer.json");
    assert_contains(check_data(0, LLAMA_FIXTURE, string("--show 0 --model_name_or_path %s", chatml)).out, "<|im_end|>");
    const char *neither = edited(LLAMA_FIXTURE, "sed -i 's/start_header_id/other/' tokenizer.json");
    assert_contains(check_data(2, LLAMA_FIXTURE, string("--model_name_or_path %s", neither)).err, "llama3 chatml");
}

/* The reference's gradients hold for whichever tensors are trained. */
static void smolvlm_trains_in_parts_and_in_chunks(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"--freeze_backbone True --unfreeze_vit_layers -1 --chunk_rows 72 --grad_checkpoint False", "post_layernorm"},
        {"--freeze_backbone True --freeze_llm True --chunk_rows 36", "modality_projection"},
        {"--freeze_mlp True --freeze_llm True --chunk_rows 36 --grad_checkpoint True", "position_embedding"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        const char *gradients = gradients_of(train_on(SMOLVLM_FIXTURE, 1, string("--max_steps 1 %s", cases[i][0])));
        run(0, "grep -qa %s %s", cases[i][1], gradients);
        assert_near(worst_error(SMOLVLM_FIXTURE "/grads.safetensors", gradients, NULL), 0, 1e-4);
    }
}

static void a_smolvlm_run_replays(void **state) {
    (void)state;
    const char *output = train_on(SMOLVLM_FIXTURE, 1, "--max_steps 2 --do_image_splitting False");
    assert_contains(run(0, "%s replay %s --step 2 --device cpu", lockstep(1), output).out,
                    string("loss %.9g", metric(output, 2, "loss")));
}

static void a_saved_smolvlms_files_agree(void **state) {
    (void)state;
    const char *tied_within = "{'tie_word_embeddings': null, 'text_config': {'tie_word_embeddings': true}}";
    const char *model = changed(SMOLVLM_FIXTURE, "config.json", tied_within);
    json_t *processor = json_pack("{sO}", "image_processor", read_json(string("%s/preprocessor_config.json", model)));
    assert_ok(json_write(string("%s/processor_config.json", model), processor, &err), err);
    json_decref(processor);

    const char *saved = fresh_path("saved");
    run(0, "%s init --model_name_or_path %s --do_image_splitting False --output_dir %s", lockstep(1), model, saved);
    json_t *newer = json_member(read_json(string("%s/processor_config.json", saved)), "image_processor");
    json_t *older = read_json(string("%s/preprocessor_config.json", saved));
    assert_true(json_is_false(json_member(newer, "do_image_splitting")));
    assert_true(json_is_false(json_member(older, "do_image_splitting")));
    assert_true(json_is_true(json_member(read_json(string("%s/config.json", saved)), "tie_word_embeddings")));
}

static void a_changed_processor_does_not_resume(void **state) {
    (void)state;
    const char *output = train_on(SMOLVLM_FIXTURE, 1, "--max_steps 1");
    const char *model = changed(SMOLVLM_FIXTURE, "preprocessor_config.json", "{'image_mean': [0.1, 0.2, 0.3]}");
    const char *again = string("%s train %s/flags.json --device cpu --per_device_train_batch_size 6 --max_steps 1 "
                               "--output_dir %s",
                               lockstep(1), SMOLVLM_FIXTURE, output);
    assert_contains(run(2, "%s --model_name_or_path %s", again, model).err, "the input model was");
    run(0, "%s", again);
}

static void what_is_ignored_or_assumed_is_said(void **state) {
    (void)state;
    const char *smolvlm = train_on(SMOLVLM_FIXTURE, 1, "--max_steps 1 --normalize_type imagenet");
    run(0, "grep 'no effect: --normalize_type' %s/train.log", smolvlm);
    const char *llama = train_on(LLAMA_FIXTURE, 1, "--max_steps 1 --max_dynamic_patch 6");
    run(0, "grep 'no effect: --max_dynamic_patch' %s/train.log", llama);
    const char *tokenizer = edited(LLAMA_FIXTURE, "rm config.json");
    assert_contains(check_data(0, LLAMA_FIXTURE, string("--model_name_or_path %s", tokenizer)).err,
                    "taken to be InternVL or Qwen");
}

static void a_family_may_have_no_rope_scaling(void **state) {
    (void)state;
    ConfigReader reader = {.folder = LLAMA_FIXTURE "/model", .files = json_object(), .err = &err};
    RopeConfig rope = {0};
    read_rope(section_of_file(&reader, "config.json"), ROPE_PLAIN, &rope);
    assert_true(ends_with(err.text, "lockstep supports only \"default\""));
    json_decref(reader.files);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(what_is_not_implemented_is_refused_by_name),
        cmocka_unit_test(both_spellings_of_rope_scaling_are_read_and_saved_alike),
        cmocka_unit_test(the_newer_processor_file_wins),
        cmocka_unit_test(another_familys_flags_are_refused),
        cmocka_unit_test(the_tokenizer_chooses_llamas_template),
        cmocka_unit_test(smolvlm_trains_in_parts_and_in_chunks),
        cmocka_unit_test(a_smolvlm_run_replays),
        cmocka_unit_test(a_saved_smolvlms_files_agree),
        cmocka_unit_test(a_changed_processor_does_not_resume),
        cmocka_unit_test(what_is_ignored_or_assumed_is_said),
        cmocka_unit_test(a_family_may_have_no_rope_scaling),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
