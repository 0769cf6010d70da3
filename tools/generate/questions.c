#include "tools/generate/questions.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/console.h"
#include "base/file.h"
#include "base/memory.h"
#include "base/number.h"

static Prompt *add_prompt(Questions *questions, const char *text) {
    APPEND(questions->prompts, questions->count, (Prompt){.text = format_string("%s", text)});
    return &questions->prompts[questions->count - 1];
}

static void add_image(Prompt *prompt, const char *path) {
    APPEND(prompt->images.items, prompt->images.count, format_string("%s", path));
}

static bool measure_prompt(const Questions *questions, Prompt *prompt, Error *err) {
    Pack pack;
    if (!pack_from_prompt(&questions->data, questions->tokenizer, prompt->text, &prompt->images, &pack, err))
        return false;
    prompt->size = (SampleSize){.rows = pack.rows, .tiles = pack.tiles, .largest_view = pack.grids ? pack.tiles : 1};
    pack_free(&pack);
    return true;
}

static bool open_prompt(Questions *questions, const Options *o, Error *err) {
    Prompt *prompt = add_prompt(questions, o->prompt);
    for (int i = 0; i < o->image.count; i++) add_image(prompt, o->image.items[i]);
    return measure_prompt(questions, prompt, err);
}

/* A picture is looked for in the working directory, and then beside the file that names it. */
static bool add_named_image(Prompt *prompt, const json_t *value, const char *file) {
    const char *name = json_string_value(value);
    if (!name) return false;
    add_image(prompt, path_exists(name) ? name : path_join(path_parent(file).text, name).text);
    return true;
}

/* NULL if the line has another form. */
static Prompt *add_prompt_of_line(Questions *questions, const json_t *line, const char *file) {
    const char *text = json_member_string(line, "prompt", NULL);
    if (!text) return NULL;
    Prompt *prompt = add_prompt(questions, text);
    const json_t *image = json_member(line, "image");
    if (image && !json_is_array(image) && !add_named_image(prompt, image, file)) return NULL;
    for (size_t i = 0; i < json_array_size(image); i++)
        if (!add_named_image(prompt, json_array_get(image, i), file)) return NULL;
    return prompt;
}

/* A record's keys would change the answer, so they are not passed over as an "id" is. */
static bool check_not_record(const json_t *line, Error *err) {
    static const char *const keys[] = {"images", "video", "videos", "system", "history"};
    for (int i = 0; i < COUNT_OF(keys); i++)
        if (json_member(line, keys[i]))
            return fail(err, "--prompts does not read \"%s\"; give such records as --val_dataset", keys[i]);
    return true;
}

static bool read_line(Questions *questions, const char *line, const char *file, Error *err) {
    json_t *parsed = json_loads(line, 0, NULL);
    Prompt *prompt = add_prompt_of_line(questions, parsed, file);
    bool ok = check_not_record(parsed, err);
    json_decref(parsed);
    if (!ok) return false;
    if (!prompt) return fail(err, "a line must be {\"prompt\": text, \"image\": a path or a list of paths}");
    return measure_prompt(questions, prompt, err);
}

static bool open_prompts(Questions *questions, const char *file, Error *err) {
    Text text = {0};
    bool ok = file_read_text(file, 1 << 28, &text, err);
    char *rest = text.data;
    for (int number = 1; ok && rest; number++) {
        const char *line = strsep(&rest, "\n");
        bool is_blank = line[strspn(line, " \t\r")] == '\0';
        ok = is_blank || read_line(questions, line, file, err) || fail_within(err, "%s:%d", file, number);
    }
    free(text.data);
    return ok;
}

static bool open_records(Questions *questions, const Options *o, Error *err) {
    DataOptions *data = &questions->data;
    data->meta_path = o->eval_meta_path;
    data->dataset = o->val_dataset;
    data->split_dataset_ratio = 0;
    data->use_packed_ds = false;
    data->questions = true;
    data->decode = true; /* so that a damaged picture is a bad record like any other */
    questions->dataset = dataset_open(data, questions->tokenizer, NULL, err);
    if (!questions->dataset) return false;
    questions->count = dataset_samples(questions->dataset);

    const BadSamples *bad = dataset_bad_samples(questions->dataset);
    if (bad->abridged) console_note("%s", bad->jsonl.data); /* there is no skipped.jsonl to hold the whole list */
    if (bad->count) console_note("lockstep: these records are bad, and get no answer:\n%s", bad->summary.data);
    console_note("%s", bad->warning.data);
    return true;
}

/* A prompt comes first, since a run's file of flags may name its evaluation set. */
bool questions_open(Questions *questions, const Options *o, const Tokenizer *tokenizer, Error *err) {
    *questions = (Questions){.data = o->data, .tokenizer = tokenizer};
    if (o->prompt && o->prompts) return fail(err, "generate takes either --prompt or --prompts; leave one out");
    if (o->prompt) return open_prompt(questions, o, err);
    if (o->image.count) return fail(err, "--image goes with --prompt; in a file, each question names its own pictures");
    if (o->prompts) return open_prompts(questions, o->prompts, err);
    if (o->val_dataset.count || o->eval_meta_path) return open_records(questions, o, err);
    return fail(err, "generate needs questions; give --prompt TEXT, --prompts FILE or --val_dataset FILE");
}

void questions_close(Questions *questions) {
    for (int64_t i = 0; questions->prompts && i < questions->count; i++) {
        Prompt *prompt = &questions->prompts[i];
        for (int k = 0; k < prompt->images.count; k++) free(prompt->images.items[k]);
        free(prompt->images.items);
        free(prompt->text);
    }
    free(questions->prompts);
    dataset_close(questions->dataset);
}

SampleSize questions_size(const Questions *questions, int64_t number) {
    return questions->dataset ? dataset_sample_size(questions->dataset, number) : questions->prompts[number].size;
}

bool questions_load(const Questions *questions, int64_t number, Question *question, Error *err) {
    if (questions->dataset) return dataset_load_question(questions->dataset, number, question, err);
    const Prompt *prompt = &questions->prompts[number];
    *question = (Question){0};
    if (!pack_from_prompt(&questions->data, questions->tokenizer, prompt->text, &prompt->images, &question->pack, err))
        return false;
    if (question->pack.rows == prompt->size.rows && question->pack.tiles == prompt->size.tiles) return true;
    question_free(question);
    return fail(err, "a picture of question %ld changed while generate ran; start it again", number + 1);
}
