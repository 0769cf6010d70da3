/* Gemma 3, beyond what test_families.c holds every family to: its template's corners, the names of its tensors,
 * and the job of ms-swift#4917. */
#include "tests/support/training.h"

#define MODEL GEMMA_FIXTURE "/model"
#define TINY "configs/hangs/inputs/tiny-gemma"

static const char *shown(const char *record, const char *flags) {
    const char *path = fresh_path("records.jsonl");
    write_text(path, record);
    const char *out =
        run(0, "%s data --model " MODEL " --dataset %s --index_cache none --show 0 %s", lockstep(1), path, flags).out;
    assert_contains(out, "<bos>");
    return strstr(out, "<bos>");
}

#define SAYS(role, text) "{\"role\": \"" role "\", \"content\": \"" text "\"}"
#define EXCHANGE SAYS("user", "Q") ", " SAYS("assistant", "A")
#define REST "Q<end_of_turn>\n<start_of_turn>model\n[[A<end_of_turn>]]\n"

static void the_system_text_opens_the_first_question(void **state) {
    (void)state;
    const char *plain = "{\"messages\": [" EXCHANGE "]}";
    assert_string_equal(shown(plain, ""), "<bos><start_of_turn>user\n" REST);
    assert_string_equal(shown(plain, "--system ''"), "<bos><start_of_turn>user\n" REST);
    assert_string_equal(shown(plain, "--system S --template gemma3_text"), "<bos><start_of_turn>user\nS\n\n" REST);
    assert_string_equal(shown("{\"messages\": [" SAYS("system", "") ", " EXCHANGE "]}", ""),
                        "<bos><start_of_turn>user\n\n\n" REST);
    assert_string_equal(
        shown("{\"messages\": [" EXCHANGE "], \"images\": [\"" FIXTURE "/images/rings.png\"]}", "--system S"),
        "<bos><start_of_turn>user\nS\n\n\n\n<start_of_image><image_soft_token> x 9<end_of_image>\n\n" REST);
}

static void a_typed_soft_token_makes_a_bad_sample(void **state) {
    (void)state;
    const char *path = fresh_path("records.jsonl");
    write_text(path, "{\"query\": \"<image_soft_token>\", \"response\": \"A\"}");
    Process p = run(2, "%s data --model " MODEL " --dataset %s --index_cache none", lockstep(1), path);
    assert_contains(string("%s%s", p.out, p.err), "<image_soft_token> with no picture");
}

static bool has_tensor(const char *model, const char *name) {
    TensorFiles files = open_tensors(model);
    bool found = tensor_find(&files, name) != NULL;
    tensor_files_close(&files);
    return found;
}

static void under_other_root(TensorHeader *header, const StoredTensor *t, __attribute__((unused)) float *values,
                             const void *context) {
    static const char *const roots[] = {"model.language_model.", "model.vision_tower.", "model.multi_modal_projector."};
    const char *const *new_roots = context;
    int i = 0;
    while (i < COUNT_OF(roots) - 1 && !starts_with(t->name, roots[i])) i++;
    tensor_header_add(header, string("%s%s", new_roots[i], t->name + strlen(roots[i])), t->shape, TYPE_F32);
}

/* A copy of the fixture's model, whose tensors have other roots. */
static const char *renamed(const char *text, const char *tower, const char *projector) {
    return rewritten_model(MODEL, under_other_root, (const char *[]){text, tower, projector});
}

static void each_naming_trains_alike_and_is_saved_as_it_came(void **state) {
    (void)state;
    static const char *const namings[][3] = {
        {"language_model.model.", "vision_tower.vision_model.", "multi_modal_projector."},
        {"language_model.model.", "vision_tower.", "multi_modal_projector."},
        {"model.language_model.", "model.vision_tower.vision_model.", "model.multi_modal_projector."},
    };
    double want = metric(train_on(GEMMA_FIXTURE, 1, ""), 4, "loss");
    for (int i = 0; i < COUNT_OF(namings); i++) {
        const char *model = renamed(namings[i][0], namings[i][1], namings[i][2]);
        const char *output = train_on(GEMMA_FIXTURE, 1, string("--model_name_or_path %s", model));
        assert_near(metric(output, 4, "loss"), want, 0);
        assert_true(has_tensor(output, string("%snorm.weight", namings[i][0])));
        assert_true(has_tensor(output, string("%spost_layernorm.weight", namings[i][1])));
        assert_true(has_tensor(output, string("%smm_input_projection_weight", namings[i][2])));
    }
}

static void lora_leaves_the_projector_and_says_so(void **state) {
    (void)state;
    const char *output = train_on(GEMMA_FIXTURE, 1, "--tuner_type lora --freeze_aligner False --max_steps 1");
    const char *matrix = "base_model.model.model.multi_modal_projector.mm_input_projection_weight";
    assert_contains(read_text(string("%s/train.log", output)), "LoRA cannot adapt this projector");
    assert_false(has_tensor(output, matrix));
    output = train_on(GEMMA_FIXTURE, 1, "--tuner_type lora --modules_to_save multi_modal_projector --max_steps 1");
    assert_true(has_tensor(output, matrix));
}

/* The reporter's flags, but for the batch. One record in 16 has a picture, so in most steps most ranks get none. */
static void eight_ranks_pass_step_21_with_few_pictures(void **state) {
    (void)state;
    const char *model = fresh_path("model"), *output = fresh_path("out");
    run(0, "%s init --model " TINY " --output_dir %s", lockstep(1), model);
    assert_true(has_tensor(model, "vision_tower.vision_model.post_layernorm.weight"));
    const char *out = run(0,
                          "%s train configs/gemma-3-4b.json --model %s --device cpu --output_dir %s --save_strategy no "
                          "--dataset configs/hangs/inputs/one-picture.jsonl 'configs/hangs/inputs/text.jsonl#15' "
                          "--per_device_train_batch_size 1 --gradient_accumulation_steps 1 --max_pixels 200704 "
                          "--max_steps 22 --logging_steps 1",
                          lockstep(8), model, output)
                          .out;
    assert_contains(out, "--max_pixels only blurs here");
    assert_int_equal(logged_steps(output), 22);
}

static void the_reporters_job_fits_eight_gpus(void **state) {
    (void)state;
    const char *flags = "configs/gemma-3-4b.json --model configs/models/gemma-3-4b-it --device cuda --world_size 8";
    assert_contains(run(0, "%s plan %s", lockstep(1), flags).out, "It fits.");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_system_text_opens_the_first_question),
        cmocka_unit_test(a_typed_soft_token_makes_a_bad_sample),
        cmocka_unit_test(each_naming_trains_alike_and_is_saved_as_it_came),
        cmocka_unit_test(lora_leaves_the_projector_and_says_so),
        cmocka_unit_test(eight_ranks_pass_step_21_with_few_pictures),
        cmocka_unit_test(the_reporters_job_fits_eight_gpus),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
