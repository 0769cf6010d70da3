/* Qwen3.5, beyond what test_families.c holds every family to: its plans, its draft head and its released shapes. */
#include "tests/support/training.h"

#define MODEL QWEN3_5_FIXTURE "/model"
#define TEST(name) static void name(__attribute__((unused)) void **state)

TEST(every_plan_gives_the_same_update) {
    static const char *const plans[] = {
        "--expert_parallel_size 2 --expert_slices 2 --grad_checkpoint True",
        "--expert_parallel_size 2 --grad_checkpoint False --chunk_rows 24",
        "--zero_stage 1 --recompute_layers 1",
    };
    for (int i = 0; i < COUNT_OF(plans); i++)
        assert_matches(train_on(QWEN3_5_FIXTURE, 2, plans[i]), QWEN3_5_FIXTURE, MODEL);
}

/* bf16 changes some of the fixture's choices of experts, which moves a gradient by a fifth, in transformers too. So
 * here every token takes every expert. */
TEST(bf16_stays_near_fp32) {
    const char *model = fresh_path("model"), *flags = string("--model_name_or_path %s --max_steps 1", model);
    run(0, "cp -r " MODEL " %s && sed -i '/num_experts_per_tok/s/2/4/' %s/config.json", model, model);
    const char *exact = train_on(QWEN3_5_FIXTURE, 1, flags);
    const char *rounded = train_on(QWEN3_5_FIXTURE, 1, string("%s --bf16 True", flags));
    assert_near(metric(rounded, 1, "loss"), metric(exact, 1, "loss"), 0.02);
    assert_near(worst_error(gradients_of(rounded), gradients_of(exact), NULL), 0, 0.05);
}

/* The same values under a name for each expert's matrices. `gate_up_proj` holds two of each expert in turn. */
static void add_experts_apart(TensorHeader *header, const StoredTensor *t) {
    int stem = (int)(strrchr(t->name, '.') - t->name), matrices = ends_with(t->name, "gate_up_proj") ? 2 : 1;
    Shape shape = {2, {t->shape.size[1] / matrices, t->shape.size[2]}};
    for (int i = 0; i < t->shape.size[0] * matrices; i++) {
        const char *matrix = matrices == 1 ? "down" : i % 2 ? "up" : "gate";
        tensor_header_add(header, string("%.*s.%d.%s_proj.weight", stem, t->name, i / matrices, matrix), shape,
                          TYPE_F32);
    }
}

/* As some fine-tunes are: with the decoder's experts one by one, beside Qwen3.6's draft head, whose own are fused. */
static void with_experts_apart(TensorHeader *header, const StoredTensor *t, __attribute__((unused)) float *values,
                               __attribute__((unused)) const void *context) {
    if (!strstr(t->name, ".experts."))
        tensor_header_add(header, t->name, t->shape, TYPE_F32);
    else if (starts_with(t->name, "mtp."))
        tensor_header_add(header, "mtp.layers.0.mlp.experts.gate_up_proj", t->shape, TYPE_F32);
    else
        add_experts_apart(header, t);
}

TEST(experts_that_are_stored_apart_train_alike_and_are_saved_so) {
    const char *fused = train_on(QWEN3_5_FIXTURE, 1, "");
    const char *apart = train_on(QWEN3_5_FIXTURE, 1,
                                 string("--model_name_or_path %s", rewritten_model(MODEL, with_experts_apart, NULL)));
    assert_near(metric(apart, 4, "loss"), metric(fused, 4, "loss"), 1e-5);
    TensorFiles saved = open_tensors(apart);
    assert_non_null(tensor_find(&saved, "model.language_model.layers.2.mlp.experts.3.up_proj.weight"));
    assert_non_null(tensor_find(&saved, "mtp.layers.0.mlp.experts.gate_up_proj"));
    tensor_files_close(&saved);
}

/* How many tensors of the draft head the model has. Each must be the fixture's, in its type too. */
static int count_draft_head(const char *model) {
    TensorFiles got = open_tensors(model), want = open_tensors(MODEL);
    int count = 0;
    for (const StoredTensor *t = got.tensors; t < got.tensors + got.count; t++) {
        if (!starts_with(t->name, "mtp.")) continue;
        const StoredTensor *original = tensor_find(&want, t->name);
        assert_true(original && original->type == t->type && shapes_equal(original->shape, t->shape));
        float *a = tensor_values(&got, t), *b = tensor_values(&want, original);
        assert_memory_equal(a, b, shape_elements(t->shape) * sizeof *a);
        free(a);
        free(b);
        count++;
    }
    tensor_files_close(&got);
    tensor_files_close(&want);
    return count;
}

TEST(the_draft_head_is_copied_as_it_is) {
    const char *full = train_on(QWEN3_5_FIXTURE, 2, "--bf16 True --max_steps 2 --save_strategy steps --save_steps 1");
    assert_int_equal(count_draft_head(full), 3);
    assert_int_equal(count_draft_head(string("%s/checkpoint-1", full)), 3);
    const char *adapter = train_on(QWEN3_5_FIXTURE, 1, "--tuner_type lora --max_steps 1 --merge_lora");
    assert_int_equal(count_draft_head(adapter), 0);
    assert_int_equal(count_draft_head(string("%s/merged", adapter)), 3);
}

/* The run goes on until it is told to stop, which is after its input model has been removed. */
TEST(a_save_outlives_the_input_model) {
    const char *model = fresh_path("model"), *output = fresh_path("out");
    run(0, "cp -r " MODEL " %s", model);
    Process job = run(0,
                      "%s train " QWEN3_5_FIXTURE "/flags.json --device cpu --model_name_or_path %s --output_dir %s "
                      "--max_steps 1000000 & job=$!; "
                      "while kill -0 $job && [ ! -s %s/metrics.jsonl ]; do sleep 0.05; done; "
                      "rm %s/model.safetensors; kill -TERM $job; wait $job; echo %s/checkpoint-*",
                      lockstep(1), model, output, output, model, output);
    assert_contains(job.err, "lacks its draft head");
    assert_int_equal(count_draft_head(string("%s/checkpoint-%d", output, logged_steps(output))), 0);
}

TEST(the_saved_config_keeps_its_rope) {
    const json_t *before = json_member(read_json(MODEL "/config.json"), "text_config");
    const char *saved = string("%s/config.json", train_on(QWEN3_5_FIXTURE, 1, "--max_steps 1"));
    const json_t *after = json_member(read_json(saved), "text_config");
    assert_true(json_equal(json_member(after, "rope_parameters"), json_member(before, "rope_parameters")));
    assert_null(json_member(after, "rope_scaling"));
}

static const json_t *plan_of(const char *model, const char *flags) {
    return plan_json(string(
        "configs/qwen3_6-35b-a3b-lora.json --model configs/models/%s --device cuda --world_size 8 %s", model, flags));
}

static int64_t integer(const json_t *plan, const char *key) { return json_integer_value(json_member(plan, key)); }

TEST(all_linear_adapts_what_ms_swift_does) {
    assert_int_equal(integer(plan_of("Qwen3.6-35B-A3B", ""), "trained_parameters"), 11238720);
    assert_int_equal(integer(plan_of("Qwen3.5-4B", ""), "trained_parameters"), 16232448);
}

TEST(only_layers_with_attention_are_said_to_keep_its_output) {
    const char *job = QWEN3_5_FIXTURE "/flags.json --device cpu";
    int64_t least = integer(plan_json(string("%s --grad_checkpoint True", job)), "bytes_per_rank");
    assert_contains(run(0, "%s plan %s --memory_limit %ld", lockstep(1), job, least).out,
                    "recomputes 3 layers, but keeps the attention output of 1\n");
}

TEST(cuda_refuses_other_heads_by_name) {
    const char *model = fresh_path("model");
    run(0, "mkdir %s && sed '/linear_.*_head_dim/s/128/64/' " MODEL "/config.json > %s/config.json", model, model);
    run(0, "%s plan --model %s --device cpu", lockstep(1), model);
    assert_contains(run(2, "%s plan --model %s --device cuda", lockstep(1), model).err, "DeltaNet heads of size 64");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_plan_gives_the_same_update),
        cmocka_unit_test(the_draft_head_is_copied_as_it_is),
        cmocka_unit_test(a_save_outlives_the_input_model),
        cmocka_unit_test(the_saved_config_keeps_its_rope),
        cmocka_unit_test(all_linear_adapts_what_ms_swift_does),
        cmocka_unit_test(cuda_refuses_other_heads_by_name),
        cmocka_unit_test(bf16_stays_near_fp32),
        cmocka_unit_test(experts_that_are_stored_apart_train_alike_and_are_saved_so),
        cmocka_unit_test(only_layers_with_attention_are_said_to_keep_its_output),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
