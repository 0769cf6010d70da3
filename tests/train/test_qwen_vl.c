/* Qwen3-VL, beyond what test_families.c holds every family to: its plans and parts, the two layouts of its experts,
 * and ms-swift's settings for it. */
#include "tests/support/training.h"

#include "base/memory.h"

#define MODEL QWEN_VL_FIXTURE "/model"
#define GATE_UP "model.language_model.layers.0.mlp.experts.gate_up_proj"

static void every_plan_gives_the_same_update(void **state) {
    (void)state;
    static const char *const plans[] = {
        "--expert_parallel_size 2 --expert_slices 2 --grad_checkpoint True",
        "--zero_stage 1 --chunk_rows 4 --grad_checkpoint False",
    };
    for (int i = 0; i < COUNT_OF(plans); i++)
        assert_matches(train_on(QWEN_VL_FIXTURE, 2, plans[i]), QWEN_VL_FIXTURE, MODEL);
}

/* The reference's gradients hold for whichever tensors are trained. Frozen layers of the tower run in place. */
static void it_trains_in_parts(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"--freeze_vit True --freeze_llm True", "deepstack_merger_list.1.linear_fc1"},
        {"--freeze_vit True --freeze_aligner True --freeze_llm True --unfreeze_vit_layers -2", "blocks.1.attn.qkv"},
        {"--freeze_aligner True --freeze_llm True --chunk_rows 40", "pos_embed"},
        {"--freeze_vit True --freeze_aligner True", "embed_tokens"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        const char *gradients = gradients_of(train_on(QWEN_VL_FIXTURE, 1, string("--max_steps 1 %s", cases[i][0])));
        run(0, "grep -qa %s %s", cases[i][1], gradients);
        assert_near(worst_error(QWEN_VL_FIXTURE "/grads.safetensors", gradients, NULL), 0, 1e-4);
    }
}

static int64_t last_size(const char *model, const char *name) {
    TensorFiles files = open_tensors(model);
    const StoredTensor *tensor = tensor_find(&files, name);
    assert_non_null(tensor);
    int64_t size = tensor->shape.size[tensor->shape.dimensions - 1];
    tensor_files_close(&files);
    return size;
}

static void transpose_each(float *values, Shape shape) {
    int64_t rows = shape.size[1], columns = shape.size[2], count = shape_elements(shape);
    float *before = memcpy(NEW(float, count), values, count * sizeof *values);
    for (int64_t i = 0; i < count; i++) {
        int64_t expert = i / (rows * columns), column = i / rows % columns, row = i % rows;
        values[i] = before[(expert * rows + row) * columns + column];
    }
    free(before);
}

/* As transformers 5 saves the fixture's model. */
static void with_experts_the_usual_way_round(TensorHeader *header, const StoredTensor *t, float *values,
                                             __attribute__((unused)) const void *context) {
    Shape shape = t->shape;
    if (strstr(t->name, ".experts.")) {
        transpose_each(values, shape);
        shape.size[1] = t->shape.size[2];
        shape.size[2] = t->shape.size[1];
    }
    tensor_header_add(header, t->name, shape, TYPE_F32);
}

static void both_layouts_of_the_experts_train_alike_and_are_saved_as_they_came(void **state) {
    (void)state;
    const char *released = train_on(QWEN_VL_FIXTURE, 1, "");
    const char *usual =
        train_on(QWEN_VL_FIXTURE, 1,
                 string("--model_name_or_path %s", rewritten_model(MODEL, with_experts_the_usual_way_round, NULL)));
    assert_near(metric(usual, 4, "loss"), metric(released, 4, "loss"), 1e-5);
    assert_int_equal(last_size(released, GATE_UP), 2 * 16);
    assert_int_equal(last_size(usual, GATE_UP), 24);
}

static void all_linear_leaves_out_the_routed_experts(void **state) {
    (void)state;
    const char *flags = "configs/qwen3-vl-30b-a3b-lora.json --model configs/models/Qwen3-VL-30B-A3B --device cuda";
    const json_t *plan = plan_json(string("%s --world_size 8", flags));
    assert_int_equal(json_integer_value(json_member(plan, "trained_parameters")), 6684672); /* as under ms-swift */
    assert_true(json_is_true(json_member(plan, "fits")));
    assert_contains(run(2, "%s plan %s --target_modules q_proj up_proj", lockstep(1), flags).err,
                    "routed experts take no adapter");
}

static Process show(int status, const char *variables, const char *record, const char *flags) {
    const char *path = fresh_path("records.jsonl");
    write_text(path, record);
    return run(status, "%s %s data --model " MODEL " --dataset %s --index_cache none --show 0 %s", variables,
               lockstep(1), path, flags);
}

#define STRIPES "\"images\": [\"" FIXTURE "/images/stripes.png\"]" /* 80 x 40 pixels, and a token is 16 x 16 */

static void ms_swifts_variables_set_the_limits_unless_a_flag_does(void **state) {
    (void)state;
    static const char *const cases[][3] = {
        {"", "", "x 10<"},
        {"MAX_PIXELS=2048", "", "x 8<"},
        {"MAX_PIXELS=2048 IMAGE_MAX_TOKEN_NUM=6", "", "x 3<"},
        {"MAX_PIXELS=2048", "--image_max_token_num 6", "x 3<"},
        {"MIN_PIXELS=4096", "", "x 18<"},
    };
    const char *record = "{\"query\": \"Q\", \"response\": \"A\", " STRIPES "}";
    for (int i = 0; i < COUNT_OF(cases); i++)
        assert_contains(show(0, cases[i][0], record, cases[i][1]).out, cases[i][2]);
    assert_contains(show(2, "MAX_PIXELS=many", record, "").err, "$MAX_PIXELS is many");
    assert_contains(show(2, "", record, "--image_max_token_num 3").err, "--image_min_token_num 4 is above");
    assert_contains(show(2, "", record, "--agent_template qwen3_5").err, "give hermes");
}

static void objects_are_written_in_either_form(void **state) {
    (void)state;
    const char *record = "{\"query\": \"Q\", \"response\": \"<ref-object><bbox>\", " STRIPES
                         ", \"objects\": {\"ref\": [\"cat\"], \"bbox\": [[8, 4, 40, 40]]}}";
    assert_contains(show(0, "", record, "").out,
                    "<|object_ref_start|>cat<|object_ref_end|><|box_start|>(100,100),(500,1000)<|box_end|>");
    assert_contains(show(0, "QWENVL_BBOX_FORMAT=new", record, "").out, "[[cat[100, 100, 500, 1000]<|im_end|>");
}

static void the_saved_processor_has_the_limits_that_were_used(void **state) {
    (void)state;
    const char *output = train_on(QWEN_VL_FIXTURE, 1, "--max_steps 1 --image_min_token_num 5 --max_pixels 3000");
    const json_t *size = json_member(read_json(string("%s/preprocessor_config.json", output)), "size");
    assert_int_equal(json_integer_value(json_member(size, "shortest_edge")), 5 * 16 * 16);
    assert_int_equal(json_integer_value(json_member(size, "longest_edge")), 3000);
    assert_contains(run(0, "%s replay %s --step 1 --device cpu", lockstep(1), output).out,
                    string("loss %.9g", metric(output, 1, "loss")));

    const char *again =
        train_on(QWEN_VL_FIXTURE, 1, string("--max_steps 1 --model_name_or_path %s --max_pixels 0", output));
    assert_contains(read_text(string("%s/train.log", again)), "limit of 3000 pixels is not used");
}

/* vocab.json and merges.txt would be read with Qwen2's rule for splitting, which is Qwen3-VL's too. */
static void only_qwen3_5_needs_its_tokenizer_json(void **state) {
    (void)state;
    const char *model = fresh_path("model");
    const char *command =
        string("%s data --model %s --dataset %s --index_cache none", lockstep(1), model, text_records());
    run(0, "cp -r configs/hangs/inputs/tiny-moe %s && cp configs/models/Qwen3-VL-30B-A3B/config.json %s", model, model);
    run(0, "%s", command);
    run(0, "sed -i s/qwen3_vl/qwen3_5/ %s/config.json", model);
    assert_contains(run(2, "%s", command).err, "has no tokenizer.json");
}

/* In one pack, the tower's outputs for DeepStack move too when an earlier answer has ended. */
static void answers_do_not_depend_on_their_neighbours(void **state) {
    (void)state;
    const char *command = string("%s generate --model " MODEL " --val_dataset " QWEN_VL_FIXTURE "/train.jsonl "
                                 "--bf16 False --device cpu --max_new_tokens 16",
                                 lockstep(1));
    assert_string_equal(run(0, "%s", command).out, run(0, "%s --max_packed_tokens 1", command).out);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_plan_gives_the_same_update),
        cmocka_unit_test(it_trains_in_parts),
        cmocka_unit_test(both_layouts_of_the_experts_train_alike_and_are_saved_as_they_came),
        cmocka_unit_test(all_linear_leaves_out_the_routed_experts),
        cmocka_unit_test(ms_swifts_variables_set_the_limits_unless_a_flag_does),
        cmocka_unit_test(objects_are_written_in_either_form),
        cmocka_unit_test(the_saved_processor_has_the_limits_that_were_used),
        cmocka_unit_test(only_qwen3_5_needs_its_tokenizer_json),
        cmocka_unit_test(answers_do_not_depend_on_their_neighbours),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
