/* `lockstep generate`: greedy answers, as a check on a model. Neighbouring questions share a pack. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/console.h"
#include "base/progress.h"
#include "dist/agree.h"
#include "dist/watchdog/watchdog.h"
#include "tools/commands.h"
#include "tools/generate/greedy.h"
#include "tools/generate/questions.h"

enum { MOST_PACKED_TOKENS = 4096 }; /* enough to keep a device busy; --max_packed_tokens can lower it */

typedef struct {
    Job job;
    Questions questions;
    int64_t with_reference, equal_to_it; /* answers so far */
} Generator;

/* The size of the pack that starts with question `first`, once its answers are at their longest. It takes as many
 * questions as the limits allow, and at least one. */
static Capacity pack_starting_at(const Generator *g, int64_t first) {
    const Options *o = g->job.options;
    int64_t most_rows = min64(o->data.max_packed_tokens, MOST_PACKED_TOKENS);
    Capacity pack = {0};
    for (int64_t number = first; number < g->questions.count; number++) {
        SampleSize size = questions_size(&g->questions, number);
        int64_t rows = size.rows + o->max_new_tokens;
        bool fits = pack.rows + rows <= most_rows &&
                    in_tile_units(&o->data.image, pack.tiles + size.tiles) <= o->data.num_images_expected;
        if (!fits && number > first) break;
        pack.rows += rows;
        pack.tiles += size.tiles;
        pack.samples++;
        pack.longest = max64(pack.longest, rows);
        pack.largest_view = max64(pack.largest_view, size.largest_view);
    }
    return pack;
}

static Capacity capacity_for_all(const Generator *g) {
    Capacity most = {.rows = 1, .samples = 1}; /* a file may hold no question */
    for (int64_t first = 0; first < g->questions.count;) {
        Capacity pack = pack_starting_at(g, first);
        most = capacity_of_both(most, pack);
        first += pack.samples;
    }
    return most;
}

/* An answer may be cut inside a character, and JSON must be UTF-8. */
static json_t *answer_as_json(const char *answer, int64_t size) {
    json_t *string = json_stringn(answer, size);
    if (string) return string;
    Text safe = {0};
    text_append_escaped_lines(&safe, answer, size);
    string = json_string(safe.data);
    free(safe.data);
    return string;
}

static void print_text(const char *answer, int64_t size) {
    Text safe = {0};
    text_append_escaped_lines(&safe, answer, size);
    puts(safe.data);
    free(safe.data);
}

static void print_json(json_t *line) {
    json_dumpf(line, stdout, JSON_ENCODE_ANY | JSON_REAL_PRECISION(15));
    putchar('\n');
    json_decref(line);
}

/* A record with no id is named by its file and line. */
static void print_record(Generator *g, int64_t number, const Question *question, json_t *answer) {
    json_t *id = question->id ? json_loads(question->id, JSON_DECODE_ANY, NULL)
                              : json_string(escaped(dataset_place(g->questions.dataset, number).text).text);
    json_t *reference = question->reference ? json_string(question->reference) : NULL;
    if (reference) g->with_reference++;
    if (json_equal(answer, reference)) g->equal_to_it++;
    print_json(json_pack("{so? so so?}", "id", id, "answer", answer, "reference", reference));
}

static void print_answer(Generator *g, int64_t number, const Question *question, const Text *generated) {
    const char *whole = generated->size ? generated->data : "";
    const char *answer = template_answer_text(g->job.options->data.chat, whole);
    int64_t size = generated->size - (answer - whole);
    if (g->questions.dataset)
        print_record(g, number, question, answer_as_json(answer, size));
    else if (g->job.options->prompts)
        print_json(answer_as_json(answer, size));
    else
        print_text(answer, size);
}

static bool answer_pack(Generator *g, int64_t first, int count, Error *err) {
    Question *questions = NEW(Question, count);
    Text *answers = NEW(Text, count);
    bool ok = true;
    for (int i = 0; ok && i < count; i++) ok = questions_load(&g->questions, first + i, &questions[i], err);
    if (ok && !answer_greedily(&g->job, questions, count, answers))
        ok = fail(err, "the model's output is not finite; --debug names the tensor");
    for (int i = 0; ok && i < count; i++) print_answer(g, first + i, &questions[i], &answers[i]);
    fflush(stdout);
    for (int i = 0; i < count; i++) question_free(&questions[i]);
    free(questions);
    texts_free(answers, count);
    return ok;
}

static void print_score(const Generator *g) {
    if (g->with_reference)
        console_note("Answers equal to their reference: %ld of %ld (%.1f%%)", g->equal_to_it, g->with_reference,
                     100 * (double)g->equal_to_it / (double)g->with_reference);
    else
        console_note("No record ends with an answer to compare with");
    int64_t bad = dataset_bad_samples(g->questions.dataset)->count;
    if (bad) console_note("; bad records left out: %ld", bad);
    console_note("\n");
}

static bool answer_all(Generator *g, Error *err) {
    console_note("Template: %s\n", options_describe_template(g->job.options).text);
    job_load(&g->job);
    watchdog_phase("generating", 0);
    for (int64_t first = 0; first < g->questions.count;) {
        int count = (int)pack_starting_at(g, first).samples;
        if (!answer_pack(g, first, count, err)) return false;
        first += count;
        if (!isatty(STDOUT_FILENO)) progress_show("Answering", first, g->questions.count);
    }
    if (g->questions.dataset) print_score(g);
    return true;
}

int command_generate(Options *options, World world) {
    if (world.ranks > 1)
        return report_agreed(world, &(Error){"generate runs on one rank; start it without mpirun"}, EXIT_BAD_INPUT);
    Options one_pack = *options; /* a run's file of flags may ask for more */
    one_pack.gradient_accumulation_steps = 1;
    one_pack.per_device_train_batch_size = 1;
    Generator g = {0};
    Error err;
    int status = EXIT_BAD_INPUT;
    if (job_open(&g.job, &one_pack, world, false, &err) &&
        questions_open(&g.questions, &one_pack, g.job.tokenizer, &err) &&
        job_prepare(&g.job, capacity_for_all(&g), &err))
        status = answer_all(&g, &err) ? 0 : EXIT_JOB_FAILED;
    questions_close(&g.questions);
    job_close(&g.job);
    return status ? error_report(&err, status) : 0;
}
