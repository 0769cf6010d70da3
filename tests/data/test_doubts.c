/* Whatever a record holds and training will not see is reported, and what is only a note is not. */
#include "base/number.h"
#include "tests/data/fixtures.h"

#define HI QUESTION("Hi", "Yo")
#define ANSWER "{'role': 'assistant', 'content': 'Yo'}"
#define ASKED(members) "{'messages': [{'role': 'user', " members "}, " ANSWER "]}"
#define GIF "R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7"

static const char *warning_of(const DataOptions *options) {
    Dataset *dataset = open_dataset(options);
    const char *warning = string("%s", dataset_bad_samples(dataset)->warning.data);
    dataset_close(dataset);
    return warning;
}

/* The records must be usable. They lie beside the pictures owl.gif and pets/dog.gif. */
static const char *warning_for(const char *records) {
    DataOptions options = test_options();
    options.max_bad_samples = 0;
    const char *folder = fresh_path("data");
    write_bytes(string("%s/owl.gif", folder), as_gif((Size){8, 8}, 1));
    write_bytes(string("%s/pets/dog.gif", folder), as_gif((Size){8, 8}, 1));
    char *path = (char *)string("%s/records.jsonl", folder);
    write_text(path, double_quoted(records));
    options.dataset = (Strings){&path, 1};
    return warning_of(&options);
}

static void a_picture_that_is_not_read_is_named_wherever_it_is(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"{'scan': 'x/page.TIFF', " HI "}", "scan"},
        {"{'notes': [{'of': {'clips': [3, 'run.webm']}}], " HI "}", "clips"},
        {"{'from': 'https://example.invalid/a.jpeg?w=1.5', " HI "}", "from"},
        {"{'from': 'https://example.invalid/a.jpeg#top', " HI "}", "from"},
        {"{'file': 'a.jpg\\n', " HI "}", "file"},
        {"{'files': '[\\'a.jpg\\']', " HI "}", "files"},
        {"{'png': 'shard/17', " HI "}", "png"},
        {"{'document': 'page.pdf', " HI "}", "document"},
        {"{'screenshot': 'shots/1', " HI "}", "screenshot"},
        {"{'image': 'owl.gif', 'mask': 'masks/owl.gif', " HI "}", "mask"},
        {ASKED("'content': '<ImageHere> See'"), "<ImageHere>"},
        {ASKED("'content': '[{\\'type\\': \\'image\\'}]'"), "\"type\": \"image\""},
        {"{'image_id': 139, " HI "}", "image_id"},
        {"{'of': {'videoId': 'v_17'}, " HI "}", "videoId"},
        {"{'img': [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 0, 1, 2, 3, 4, 5], " HI "}", "img"},
        {"{'pixel_values': [[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 0, 1, 2, 3, 4, 5]], " HI "}", "pixel_values"},
        {"{'visual': 'frames/17', " HI "}", "visual"},
        {"{'captions': {'owl.gif': 'An owl'}, " HI "}", "owl.gif"},
        {"{'extra': '{\\'image\\': \\'owl.gif\\', \\'n\\': 1}', " HI "}", "extra"},
        {"{'blob': '" GIF "', " HI "}", "blob"},
        {"{'videoPath': 'frames/17', " HI "}", "videoPath"},
        {"{'sourceVideo': 'frames/17', " HI "}", "sourceVideo"},
        {"{'Image': {'url': 'no ending'}, " HI "}", "Image"},
        {"{'image': 'owl.gif', 'images': ['pets/dog.gif'], " HI "}", "images"},
        {"{'image': 'owl.gif', 'video': 'pets', " HI "}", "video"},
        {"{'image': 'owl.gif', 'other': 'pets/dog.gif', " HI "}", "other"},
        {"{'instruction': 'Describe', 'input': 'owl.gif', 'output': 'Yo'}", "input"},
        {ASKED("'content': 'Hi', 'attachments': ['owl.gif']"), "attachments"},
        {ASKED("'content': {'image': 'owl.gif', 'text': 'Hi'}"), "image"},
        {ASKED("'content': [{'type': 'text', 'text': 'Hi', 'image': 'owl.gif'}]"), "image"},
        {ASKED("'content': [{'image': 'owl.gif', 'video': 'pets'}]"), "video"},
        {ASKED("'content': 'See <img>owl.gif</img>'"), "<img"},
        {ASKED("'content': 'See ![an owl](owl.gif)'"), "!["},
        {ASKED("'content': 'See <|image_1|>'"), "<|image"},
        {ASKED("'content': 'See <video>'"), "<video"},
        {"{'image': 'owl.gif', 'system': 'Like <image>', " HI "}", "<image"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++)
        assert_contains(warning_for(cases[i][0]),
                        string(":1, mention a picture that training will not see (at \"%s\")", cases[i][1]));
}

static void a_second_text_is_named_wherever_it_is(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"{'problem': 'Add them', 'input': '1 2', 'output': '3'}", "problem"},
        {"{'query': 'Hi', 'answer': 3, 'solution': 'Count'}", "solution"},
        {"{'query': 'Hi', 'answer': 'Yo', 'answers': ['Ho', 'Ha']}", "answers"},
        {"{'query': 'Hi', 'Query': 'Ho', 'answer': 'Yo'}", "Query"},
        {"{'instruction': 'Sum up', 'context': 'Long ago', 'response': 'Yo'}", "context"},
        {"{'query': 'Pick\\nA\\nB', 'response': 'A', 'answer': 'B'}", "answer"},
        {"{'messages': [{'role': 'system', 'message': 'S'}, " ANSWER "]}", "message"},
        {ASKED("'content': 'Hi', 'rejected': 'Ho'"), "rejected"},
        {"{'text': 'Some words', 'answer': 'Yo'}", "answer"},
        {"{'messages': [" ANSWER "], " HI "}", "messages"},
        {"{'dialog': [" ANSWER "], " HI "}", "dialog"},
        {"{'chosen': 'Ho', " HI "}", "chosen"},
        {"{'history': [['A', 'B']], " HI "}", "history"},
        {"{'history': [['A', 'B', 'C']], 'query': 'Hi', 'answer': 'Yo'}", "history"},
        {"{'system': 'S', 'messages': [{'role': 'system', 'content': 'T'}, " ANSWER "]}", "system"},
        {"{'conversation': [{'system': 'S', 'human': 'Hi', 'assistant': 'Yo'}]}", "system"},
        {"{'messages': [{'role': 'assistant', 'content': 'Yo', 'reasoning_content': 'Hm'}]}", "reasoning_content"},
        {ASKED("'value': 'Hi', 'content': 'Ho'"), "content"},
        {ASKED("'from': 'gpt', 'content': 'Hi'"), "role"},
        {ASKED("'content': [{'type': 'image', 'image': 'owl.gif', 'text': 'Hi'}]"), "text"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++)
        assert_contains(warning_for(cases[i][0]),
                        string(":1, hold a second text that training will not see (at \"%s\")", cases[i][1]));
    assert_contains(warning_for("{'query': 'Hi', 'query': 'Ho', 'answer': 'Yo'}"), "the same key twice");
    assert_contains(warning_for(ASKED("'content': 'Hi', 'content': 'Ho',")), "the same key twice");
}

static void a_thought_that_never_opens_is_reported(void **state) {
    (void)state;
    assert_contains(warning_for("{'query': 'Hi', 'answer': 'Hm</think>Yo'}"), "</think> and no <think>");
    assert_string_equal(warning_for("{'query': 'What is </think>', 'answer': '<think>Hm</think>Yo'}"), "");
}

static void notes_and_repeats_raise_no_doubt(void **state) {
    (void)state;
    static const char *const records[] = {
        "{'id': 'dog.gif', 'image': 'pets/dog.gif', 'image_id': '17', 'image_width': 8, 'video': '', " HI "}",
        "{'image': 'owl.gif', 'images': ['owl.gif'], 'question': 'Hi', 'answer': 'Yo', " HI "}",
        "{'image': {'bytes': '" GIF "', 'path': 'was.gif'}, " HI "}",
        "{'image': 'pets/dog.gif', 'coco_url': 'http://example.invalid/val/dog.gif?w=1', 'image_name': 'dog', " HI "}",
        "{'image': 'pets/dog.gif', 'id': '/old/pets/dog.gif', 'format': '.gif', 'TOPIC': 'Dogs', " HI "}",
        "{'image_id': null, 'video_id': -1, 'topic_id': 4, 'query': 'Hi', 'answer': 'Yo', 'answers': ['Yo']}",
        "{'image': 'owl.gif', 'sizes': {'owl.gif': [8, 8]}, " HI "}",
        "{'has_image': 'no', 'num_images': '0', 'media': 'text', 'video': null, 'photo': 'None', " HI "}",
        "{'image': 'owl.gif', 'question': 'Hi', " QUESTION("Hi\\n<image>", "Yo") "}",
        "{'metadata': {'question': 'As first asked', 'source': 'a.html', 'timeframe': 'May'}, " HI "}",
        "{'instruction': 'Hi', 'input': 'you', 'output': 'Yo', 'history': [], 'system': 'S', 'prompt': null}",
        "{'query': 'What does vec![1] in a file like a.png do', 'answer': 'logo.png'}",
        "{'query': {'a': 1}, 'answer': {'html': '<img src=a>'}}",
        "{'tools': [{'name': 'f', 'image': 'a path'}], 'messages': [{'role': 'tool_call', 'content': {'name': 'f', "
        "'arguments': {'image': 'a.png'}}}, {'role': 'tool', 'content': {'text': 'made'}}]}",
        ASKED("'from': 'human', 'content': [{'type': 'image', 'image': 'owl.gif', 'text': null}, {'text': 'Hi'}]"),
    };
    for (int i = 0; i < COUNT_OF(records); i++) assert_string_equal(warning_for(records[i]), "");
    assert_string_equal(warning_for(string("{'note':\t'%0*d', " HI "}", 1 << 20, 0)),
                        ""); /* long enough to be counted */
}

static void mended_records_are_counted(void **state) {
    (void)state;
    const char *warning =
        warning_for("{" HI "}\n{'query': 'Hi', 'answer': [{'text': NaN}], 'response': True}\n"
                    "{'messages': [{'role': 'tool_call', 'content': {'name': 'f', 'arguments': '[1e0, None]'}}]}\n"
                    "{'query': 'Hi', 'answer': 99999999999999999999}");
    assert_contains(warning, "warning: 3 of the records, first ");
    assert_contains(warning, "records.jsonl:2, were mended to parse");
}

static void a_table_saved_by_columns_is_not_a_record(void **state) {
    (void)state;
    static const char *const tables[] = {
        "{'instruction': {'4': 'A', '9': 'B'}, 'output': {'4': 'C', '9': 'D'}}",
        "{'text': {'0': 'A', '1': 'B'}}",
        "{'question': ['A', 'B'], 'answer': ['C', 'D']}",
        "{'messages': {'0': [" ANSWER "]}}",
    };
    for (int i = 0; i < COUNT_OF(tables); i++) {
        assert_contains(outcome(test_options(), tables[i]), "bad: ");
        assert_contains(outcome(test_options(), tables[i]), "a table saved by columns");
    }
    assert_contains(warning_for("{'query': {'x': 'A', 'y': 'B'}, 'answer': {'x': 'C', 'y': 'D'}}"), "may be a table");
}

static void a_file_that_gives_no_sample_is_named(void **state) {
    (void)state;
    DataOptions options = test_options();
    const char *folder = fresh_path("data");
    write_text(string("%s/good.jsonl", folder), double_quoted("{" HI "}"));
    write_text(string("%s/small.jsonl", folder), double_quoted("{" HI "}"));
    write_text(string("%s/broken.jsonl", folder), "{oops");
    char *empty = (char *)string("%s/empty.json", folder);
    write_text(empty, "[]");
    options.dataset = (Strings){&empty, 1};
    options.meta_path = string("%s/meta.json", folder);
    write_text(options.meta_path,
               double_quoted("{'a': {'annotation': 'good.jsonl'}, 'b': {'annotation': 'broken.jsonl'},"
                             " 'c': {'annotation': 'small.jsonl', 'repeat_time': 0.9}}"));
    const char *warning = warning_of(&options);
    assert_contains(warning, "broken.jsonl gives no sample, since all of its records are bad");
    assert_contains(warning, "small.jsonl gives no sample, since its repeat_time leaves no record");
    assert_contains(warning, "empty.json gives no sample, since it holds no record");
    assert_null(strstr(warning, "good.jsonl"));
}

static void the_cache_keeps_doubts(void **state) {
    (void)state;
    DataOptions options = test_options();
    options.index_cache = fresh_path("cache");
    use_records(&options, "{" HI "}\n{'photo': 'x', " HI "}");
    const char *first = warning_of(&options);
    assert_contains(first, ":2, mention a picture that training will not see (at \"photo\")");
    assert_string_equal(warning_of(&options), first);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_picture_that_is_not_read_is_named_wherever_it_is),
        cmocka_unit_test(a_second_text_is_named_wherever_it_is),
        cmocka_unit_test(a_thought_that_never_opens_is_reported),
        cmocka_unit_test(notes_and_repeats_raise_no_doubt),
        cmocka_unit_test(mended_records_are_counted),
        cmocka_unit_test(a_table_saved_by_columns_is_not_a_record),
        cmocka_unit_test(a_file_that_gives_no_sample_is_named),
        cmocka_unit_test(the_cache_keeps_doubts),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
