/* Preference pairs: their forms, their pictures, their limits and their packs. */
#include <math.h>

#include "base/number.h"
#include "tests/data/fixtures.h"

#define USER(text) "{'role': 'user', 'content': '" text "'}"
#define ANSWER(text) "{'role': 'assistant', 'content': '" text "'}"
#define SYSTEM "'system': 'S', "
#define YO_OR_NO "'chosen': 'Yo', 'rejected': 'No'"
#define ASKED(question) "{system\nS}\n{user\n" question "}\n{assistant\n"

static DataOptions pair_options(void) {
    DataOptions options = test_options();
    options.pairs = true;
    options.truncation_strategy = TRUNCATE_DELETE;
    return options;
}

static void every_form_gives_the_same_pair(void **state) {
    (void)state;
    static const char *const forms[] = {
        "{'system_prompt': 'S', 'question': 'Hi', 'answer': 'A note', " YO_OR_NO "}",
        "{" SYSTEM "'messages': [" USER("Hi") ", " ANSWER("Yo") "], 'rejected_response': 'No', 'rejected': null}",
        "{" SYSTEM "'messages': [" USER("Hi") ", " ANSWER("Yo") "], 'rejected_response': [" ANSWER("No") "]}",
        "{" SYSTEM
        "'messages': [" USER("Hi") ", " ANSWER("Yo") "], 'rejected_messages': [" USER("Hi") ", " ANSWER("No") "]}",
        "{" SYSTEM "'query': 'Hi', 'response': 'Yo', 'rejected_response': 'No'}",
        "{" SYSTEM "'conversation': [{'human': 'Hi', 'assistant': 'Yo'}], 'rejected_response': 'No'}",
        "{" SYSTEM "'prompt': 'Hi', " YO_OR_NO "}",
        "{" SYSTEM "'prompt': [" USER("Hi") "], 'chosen': [" ANSWER("Yo") "], 'rejected': [" ANSWER("No") "]}",
        "{" SYSTEM "'prompt': 'Hi', 'messages': [" USER("Hi") ", " ANSWER("Yo") "], 'chosen': [" USER("Hi") ", " ANSWER(
            "Yo") "], 'rejected': [" USER("Hi") ", " ANSWER("No") "]}",
        "{" SYSTEM "'instruction': 'Hi', 'input': '', 'history': [], " YO_OR_NO "}",
        "{" SYSTEM "'conversations': [{'from': 'human', 'value': 'Hi'}], 'chosen': {'from': 'gpt', 'value': 'Yo'}, "
        "'rejected': {'from': 'gpt', 'value': 'No'}}",
        "{" SYSTEM QUESTION("Hi", "Yo") ", " YO_OR_NO "}",
    };
    for (int i = 0; i < COUNT_OF(forms); i++) {
        assert_string_equal(outcome(pair_options(), forms[i]), ASKED("Hi") "[Yo}]\n" ASKED("Hi") "[No}]\n");
        DataOptions options = pair_options();
        use_records(&options, forms[i]);
        Dataset *dataset = open_dataset(&options);
        assert_string_equal(dataset_bad_samples(dataset)->warning.data, "");
        dataset_close(dataset);
    }
}

static void only_the_last_answer_is_scored(void **state) {
    (void)state;
    assert_string_equal(
        outcome(pair_options(), "{" SYSTEM "'instruction': 'Q', 'history': [['Hi', 'A']], " YO_OR_NO "}"),
        ASKED("Hi") "A}\n{user\nQ}\n{assistant\n[Yo}]\n" ASKED("Hi") "A}\n{user\nQ}\n{assistant\n[No}]\n");
}

static void what_is_no_pair_is_named(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"{" QUESTION("Hi", "Yo") "}", "it has no rejected answer"},
        {"{'question': 'Hi', 'chosen': 'Yo'}", "\"chosen\" but no \"rejected\""},
        {"{'question': 'Hi', 'rejected': 'No'}", "its chosen conversation does not end in an answer"},
        {"{" QUESTION("Hi", "Yo") ", 'rejected': false}", "true or false"},
        {"{" YO_OR_NO "}", "but no question"},
        {"{'question': 'Hi', 'chosen': 'Yo', 'rejected': 'Yo'}", "conversations are the same"},
        {"{" QUESTION("Hi", "Yo") ", 'rejected_messages': [" USER("Hi") "]}", "its rejected conversation does not end"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) assert_contains(outcome(pair_options(), cases[i][0]), cases[i][1]);

    DataOptions options = pair_options();
    use_records(&options, cases[0][0]);
    assert_contains(refusal(&options), "a single answer, in preference training");
    options = test_options();
    const char *pair = "{" SYSTEM QUESTION("Hi", "Yo") ", 'rejected_response': 'No'}";
    use_records(&options, pair);
    assert_contains(refusal(&options),
                    "a preference pair, in supervised training: 1 record; add --rlhf_type dpo or a --loss_type");
    options.ignores_pairs = true;
    assert_string_equal(outcome(options, pair), ASKED("Hi") "[Yo}]\n");
}

static Pack first_sample(DataOptions options, const char *record) {
    Pack pack;
    Error err;
    use_records(&options, record);
    Dataset *dataset = open_dataset(&options);
    assert_ok(dataset_load(dataset, 0, &pack, &err), err);
    dataset_close(dataset);
    return pack;
}

static void pictures_are_decoded_once_unless_they_differ(void **state) {
    (void)state;
    const char *wide = write_picture((Size){16, 8}), *square = write_picture((Size){8, 8});
    const char *start = string("{" SYSTEM QUESTION("<image>", "Yo") ", 'images': ['%s'], ", wide);
    Pack shared = first_sample(pair_options(), string("%s'rejected_response': 'No'}", start));
    assert_string_equal(spelled(&shared), ASKED("<img>###</img>") "[Yo}]\n" ASKED("<img>###</img>") "[No}]\n");
    assert_int_equal(shared.tiles, 3);

    Pack apart = first_sample(pair_options(), string("%s'rejected_images': ['%s']}", start, square));
    Pack alone = first_sample(test_options(), string("{" QUESTION("<image>", "Yo") ", 'image': '%s'}", square));
    assert_string_equal(spelled(&apart), ASKED("<img>###</img>") "[Yo}]\n" ASKED("<img>#</img>") "[Yo}]\n");
    assert_int_equal(apart.tiles, 4);
    size_t tile = (size_t)8 * 8 * 3;
    assert_memory_equal(apart.pixels, shared.pixels, 3 * tile);
    assert_memory_equal(apart.pixels + 3 * tile, alone.pixels, tile);
    pack_free(&shared);
    pack_free(&apart);
    pack_free(&alone);
}

/* The last token of each conversation is not scored. */
static void a_cut_that_would_spoil_a_pair_names_the_length_that_fits(void **state) {
    (void)state;
    const char *record =
        string("{" SYSTEM "'question': 'What is in it?<image>', 'image': '%s', 'chosen': 'Yo', 'rejected': 'Yo yo!'}",
               write_picture((Size){16, 8}));
    DataOptions options = pair_options();
    Pack whole = first_sample(options, record);
    int chosen = whole.samples[0].chosen_rows, longer = whole.rows - chosen;
    pack_free(&whole);
    const struct {
        int limit;
        const char *harm;
    } cuts[] = {{longer - 2, "fall inside an answer"},
                {chosen - 4, "leave no answer"},
                {chosen - 18, "fall before the end of an image"}};
    for (int i = 0; i < COUNT_OF(cuts); i++) {
        options.max_seq_length = cuts[i].limit;
        assert_contains(outcome(options, record),
                        string("would %s; it needs --max_seq_length %d", cuts[i].harm, longer));
    }
    options.max_seq_length = longer - 1;
    assert_contains(outcome(options, record), "[Yo yo!}]");
    options.max_seq_length = longer - 2;
    options.fit_tiles = true;
    assert_string_equal(outcome(options, record), ASKED("What is in it?<img>#</img>") "[Yo}]\n" ASKED(
                                                      "What is in it?<img>#</img>") "[Yo yo!}]\n");

    options.fit_tiles = false;
    options.truncation_strategy = TRUNCATE_RIGHT;
    assert_true(ends_with(outcome(options, record), "[Yo yo!]"));
    options.max_seq_length = chosen - 2;
    assert_contains(outcome(options, record), "would leave the two the same");

    options = pair_options();
    options.use_packed_ds = true;
    options.max_packed_tokens = chosen + longer - 1;
    assert_contains(outcome(options, record), string("it needs --max_packed_tokens %d", chosen + longer));
}

static void packs_hold_whole_pairs_with_their_references(void **state) {
    (void)state;
    enum { PAIRS = 20, LOST = 7 };
    const char *records = "";
    float references[PAIRS][PAIR];
    for (int i = 0; i < PAIRS; i++) {
        records = string("%s{" SYSTEM "'prompt': 'Hi', 'chosen': 'Y%*s', 'rejected': 'No'}\n", records, i, "");
        references[i][CHOSEN] = i == LOST ? NAN : (float)-i;
        references[i][REJECTED] = -100;
    }
    DataOptions options = pair_options();
    options.use_packed_ds = true;
    options.max_packed_tokens = 256;
    use_records(&options, records);
    Dataset *dataset = open_dataset(&options);
    Schedule *schedule = schedule_create(dataset, &(ScheduleOptions){.packs = 1, .row_cost = 1});
    schedule_use_references(schedule, *references);
    ScheduleSize size = schedule_size(schedule);
    assert_true(size.packs < PAIRS / 2);
    assert_int_equal(size.capacity.longest, dataset_sample_size(dataset, PAIRS - 1).longest);

    Loader *loader = loader_start(schedule, 0, 1, 0, size.steps);
    int seen = 0;
    for (int step = 0; step < size.steps; step++) {
        const Pack *pack = loader_next(loader, &(Text){0});
        for (const PackedSample *s = pack->samples; s < pack->samples + pack->n_samples; s++) {
            assert_memory_equal(s->reference, references[s->id], sizeof s->reference);
            assert_int_equal(sequence_rows(*s, CHOSEN) - sequence_rows(*s, REJECTED), s->id - 1);
            seen |= 1 << s->id;
        }
    }
    assert_int_equal(seen, (1 << PAIRS) - 1 - (1 << LOST));
    loader_stop(loader);
    schedule_destroy(schedule);
    dataset_close(dataset);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_form_gives_the_same_pair),
        cmocka_unit_test(only_the_last_answer_is_scored),
        cmocka_unit_test(what_is_no_pair_is_named),
        cmocka_unit_test(pictures_are_decoded_once_unless_they_differ),
        cmocka_unit_test(a_cut_that_would_spoil_a_pair_names_the_length_that_fits),
        cmocka_unit_test(packs_hold_whole_pairs_with_their_references),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
