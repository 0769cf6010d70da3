/* `lockstep data` and `lockstep tokenize`, as a user runs them. */
#include "tests/data/fixtures.h"

/* Three samples of 41, 35 and 33 tokens, the last with an escape character, and a bad record. */
static const char *data_command(void) {
    DataOptions options = test_options();
    use_records(&options,
                string("{'system': 'S', 'image': '%s', " QUESTION("<image>Hi", "Yo") "}\n{'system': 'S', " QUESTION(
                           "H", "Yo") "}\n"
                                      "{'system': 'S', " QUESTION("", "\\u001b") "}\n{oops",
                       write_picture((Size){56, 28})));
    return string("%s data --model_name_or_path %s --conv_style internvl2_5 --dataset %s --force_image_size 28 "
                  "--dynamic_image_size True --use_thumbnail True",
                  lockstep(1), write_tokenizer(VOCAB_AND_MERGES, true), options.dataset.items[0]);
}

static void data_reports_what_training_would_get(void **state) {
    (void)state;
    const char *out =
        run(0, "%s --max_bad_samples 1 --max_seq_length 39 --use_packed_ds True --max_packed_tokens 70 --world_size 2",
            data_command())
            .out;
    assert_contains(out, "samples   3, of which 1 with images");
    assert_contains(out, "tokens    107,");
    assert_contains(out, "labelled  7 tokens");
    assert_contains(out, "tiles     3,");
    assert_contains(out, "1 samples lose 2 tokens; a length of 41 would cut none");
    assert_contains(out, "32 to     63         3 ####");
    assert_contains(out, "packs     2 of 70 tokens, fill 76.43%");
    assert_contains(out, "steps     1 an epoch");
    assert_contains(out, "records.jsonl:4: not valid JSON");
    assert_contains(run(2, "%s", data_command()).err, "records.jsonl:4");
}

static void show_marks_the_labels_and_escapes_the_text(void **state) {
    (void)state;
    const char *command = string("%s --max_bad_samples 1", data_command());
    assert_contains(run(0, "%s --show 0", command).out,
                    "<img><IMG_CONTEXT> x 3</img>Hi<|im_end|>\n<|im_start|>assistant\n[[Yo<|im_end|>]]\n");
    assert_contains(run(0, "%s --show 2", command).out, "[[\\u001b<|im_end|>]]");
    assert_contains(run(2, "%s --show 3", command).err, "numbered 0 to 2");
}

static void dump_writes_tokens_and_tiles(void **state) {
    (void)state;
    const char *folder = fresh_path("new/dump");
    run(0, "%s --max_bad_samples 1 --dump %s", data_command(), folder);
    assert_contains(read_text(string("%s/samples.jsonl", folder)),
                    "-100, 89, 111, 268, -100], \"tiles\": 3}\n{\"input_ids\": [267, ");
    assert_true(starts_with(read_text(string("%s/0.ppm", folder)), "P6\n28 84\n255\n"));
    assert_false(path_exists(string("%s/1.ppm", folder)));
    assert_contains(read_text(string("%s/skipped.jsonl", folder)), "\"line\": 4");
}

static void tokenize_prints_an_array_a_line(void **state) {
    (void)state;
    const char *input = fresh_path("input"), *model = write_tokenizer(MERGES_AS_STRINGS, false);
    write_text(input, double_quoted("\ufeff{'text': 'ab\\u0000'}\r\n\r\n{'text': ''}\n{'words': 1}"));
    Process process = run(2, "%s tokenize --model_name_or_path %s < %s", lockstep(1), model, input);
    assert_string_equal(process.out, "[259, 0]\n[]\n");
    assert_contains(process.err, "standard input:4");
}

/* One picture has a sound header and too few pixels, so only the rank that decodes it finds out. */
static void a_picture_that_fails_in_training_is_skipped_once(void **state) {
    (void)state;
    Size size = {40, 40};
    Text cut = as_png(noise(size, 1), size, 0);
    cut.size /= 2;
    DataOptions options = test_options();
    use_records(&options, string("{'image': '%s', " QUESTION("Hi", "Yo") "}\n{" QUESTION("Hi", "No") "}\n",
                                 write_bytes(fresh_path("cut.png"), cut)));
    const char *out = fresh_path("out"),
               *train = string("%s train --model_name_or_path tests/fixture/model --conv_style internvl2_5 "
                               "--force_image_size 56 --dataset %s --per_device_train_batch_size 1 --max_steps 3",
                               lockstep(2), options.dataset.items[0]);
    run(0, "%s --max_bad_samples 1 --output_dir %s", train, out);
    const char *skipped = read_text(string("%s/skipped.jsonl", out));
    assert_contains(skipped, "cut.png: the file is cut short");
    assert_string_equal(strchr(skipped, '\n'), "\n");
    assert_contains(run(3, "%s --max_bad_samples 0 --output_dir %s", train, fresh_path("out")).err, "cut.png");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_picture_that_fails_in_training_is_skipped_once),
        cmocka_unit_test(data_reports_what_training_would_get),
        cmocka_unit_test(show_marks_the_labels_and_escapes_the_text),
        cmocka_unit_test(dump_writes_tokens_and_tiles),
        cmocka_unit_test(tokenize_prints_an_array_a_line),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
