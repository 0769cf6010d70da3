#include "train/output/report.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/number.h"
#include "base/path.h"
#include "base/progress.h"
#include "train/output/checkpoint.h"
#include "train/output/folder.h"
#include "train/output/plot.h"
#include "train/output/tensorboard.h"

static const size_t NINE_DIGITS = JSON_REAL_PRECISION(9); /* enough to give back any fp32 number */

/* The steps since the last logged one. A checkpoint keeps it, so that a resumed run logs the same means. */
typedef struct {
    double loss_sum;
    PairMetrics pair_sums;
    int64_t updates, skipped;
} Window;

/* With no live line, as under mpirun, a plain one shows after so long without a logged step. */
static const double QUIET_SECONDS = 30;

/* A log of JSON lines. It is opened, at the latest, for its first line. */
typedef struct {
    const char *name;
    File file;
    Text unwritten; /* after a failure, to be tried again */
} Lines;

struct Report {
    const Options *options;
    const char *folder;
    File log, events; /* the second may be closed */
    Lines metrics, evaluations;
    int64_t first_step, step, total_steps, tokens_seen;
    double epoch;
    Window window;
    json_t *history;     /* trainer_state.json's log_history; it has no timing, so that checkpoints repeat */
    json_t *saved_steps; /* of the checkpoints that --save_strategy has asked for, also the deleted ones */
    double first_step_end, next_redraw;
    bool on_terminal;
    Str live; /* the progress line that is showing, or "" */
};

int64_t interval_steps(double flag, int64_t total_steps) {
    return max64(1, (int64_t)ceil(flag < 1 ? flag * (double)total_steps : flag));
}

/* JSON has no NaN and no infinity. */
static void set_real(json_t *object, const char *key, double value) {
    json_object_set_new(object, key, isfinite(value) ? json_real(value) : json_null());
}

static void set_integer(json_t *object, const char *key, int64_t value) {
    json_object_set_new(object, key, json_integer(value));
}

void set_pair_metrics(json_t *object, const Options *options, const PairMetrics *pairs) {
    for (int i = 0; i < pair_metrics_in(options); i++) set_real(object, PAIR_METRIC_NAMES[i], pairs->of[i]);
}

/* For a line of the log. */
static Str describe_pairs(const Report *report, const PairMetrics *pairs) {
    if (!report->options->data.pairs) return (Str){""};
    return strf("  rewards %.3f %.3f  margin %.3f  accuracy %.3f", pairs->of[REWARD_CHOSEN], pairs->of[REWARD_REJECTED],
                pairs->of[REWARD_MARGIN], pairs->of[REWARD_ACCURACY]);
}

static Path in_output(const Report *report, const char *name) { return path_join(report->folder, name); }

/* The history */

/* A new last entry, for the caller to fill. */
static json_t *add_to_history(Report *report, int64_t step) {
    json_t *entry = json_pack("{sI sf}", "step", (json_int_t)step, "epoch", report->epoch);
    json_array_append_new(report->history, entry);
    return entry;
}

static void add_evaluation(Report *report, int64_t step, json_t *metrics) {
    json_t *entry = add_to_history(report, step), *value;
    const char *name;
    json_object_foreach(metrics, name, value) {
        if (strcmp(name, "step") != 0) json_object_set(entry, strf("eval_%s", name).text, value);
    }
}

bool report_has_evaluation(const Report *report, int64_t step) {
    if (!report) return false;
    const json_t *last = json_array_get(report->history, json_array_size(report->history) - 1);
    return json_object_get(last, "eval_loss") && json_integer_value(json_member(last, "step")) == step;
}

void report_save_is_due(Report *report) {
    if (!report) return;
    json_t *saves = report->saved_steps;
    if (report->step > json_integer_value(json_array_get(saves, json_array_size(saves) - 1)))
        json_array_append_new(saves, json_integer(report->step));
}

static bool plot(const Report *report, Error *err) {
    Text svg = {0};
    plot_losses(report->history, &svg);
    bool ok = file_replace(in_output(report, "loss.svg").text, svg.data, svg.size, err);
    free(svg.data);
    return ok;
}

/* Opening */

/* Opens the log, without the first line that is torn or of a later step and all that follows it. The caller releases
 * *last, which is the last line that stays, or NULL. */
static bool continue_lines(const Report *report, Lines *lines, json_t **last, Error *err) {
    Path path = in_output(report, lines->name);
    Text old = {0};
    bool ok = !report->step || !path_exists(path.text) || file_read_all(path.text, INT64_MAX, &old, err);
    int64_t kept = 0;
    while (ok && kept < old.size) {
        const char *line = old.data + kept, *end = memchr(line, '\n', old.size - kept);
        json_t *parsed = end ? json_loadb(line, end - line, 0, NULL) : NULL, *step = json_member(parsed, "step");
        if (!json_is_integer(step) || json_integer_value(step) > report->step) {
            json_decref(parsed);
            break;
        }
        json_decref(*last);
        *last = parsed;
        kept = end + 1 - old.data;
    }
    free(old.data);
    return ok && file_continue(&lines->file, path.text, kept, err);
}

static bool continue_metrics(Report *report, Error *err) {
    json_t *last = NULL;
    bool ok = continue_lines(report, &report->metrics, &last, err);
    json_decref(last);
    return ok;
}

/* A checkpoint is saved before its step is evaluated, so its history lacks what the log may have. */
static bool continue_evaluations(Report *report, Error *err) {
    if (!path_exists(in_output(report, report->evaluations.name).text)) return true;
    json_t *last = NULL;
    bool ok = continue_lines(report, &report->evaluations, &last, err);
    bool of_this_step = last && json_integer_value(json_member(last, "step")) == report->step;
    if (of_this_step && !report_has_evaluation(report, report->step)) add_evaluation(report, report->step, last);
    json_decref(last);
    return ok;
}

/* A sum is a string, since it needs more digits than the file's numbers have. Earlier releases wrote a number. */
static Window window_from_json(const json_t *saved) {
    const json_t *sum = json_member(saved, "loss_sum");
    Window window = {.loss_sum = json_is_string(sum) ? strtod(json_string_value(sum), NULL) : json_number_value(sum),
                     .updates = json_integer_value(json_member(saved, "updates")),
                     .skipped = json_integer_value(json_member(saved, "skipped"))};
    for (int i = 0; i < PAIR_METRICS; i++)
        window.pair_sums.of[i] = strtod(json_member_string(saved, PAIR_METRIC_NAMES[i], "0"), NULL);
    return window;
}

static json_t *window_to_json(Window window, const Options *options) {
    json_t *saved = json_pack("{ss sI sI}", "loss_sum", strf("%.17g", window.loss_sum).text, "updates",
                              (json_int_t)window.updates, "skipped", (json_int_t)window.skipped);
    for (int i = 0; i < pair_metrics_in(options); i++)
        json_object_set_new(saved, PAIR_METRIC_NAMES[i], json_string(strf("%.17g", window.pair_sums.of[i]).text));
    return saved;
}

/* For a run that had no metric until now, and so kept no list. */
static void find_saved_steps(Report *report) {
    int count;
    int64_t *steps = list_checkpoints(report->folder, &count);
    for (int i = count - 1; i >= 0; i--)
        if (!checkpoint_is_timed(checkpoint_path(report->folder, steps[i]).text))
            json_array_append_new(report->saved_steps, json_integer(steps[i]));
    free(steps);
}

/* Takes up what report_save left in the checkpoint. Without it, only the history starts anew. */
static void restore_state(Report *report) {
    Path own = checkpoint_path(report->folder, report->step);
    const char *named = report->options->resume_from_checkpoint;
    const char *checkpoint = named && !path_exists(own.text) ? named : own.text;
    Error absent;
    json_t *state = json_read_object(path_join(checkpoint, "trainer_state.json").text, &absent);
    report->window = window_from_json(json_member(json_member(state, "stateful_callbacks"), "lockstep"));
    report->epoch = json_number_value(json_member(state, "epoch"));
    report->tokens_seen = json_integer_value(json_member(state, "num_input_tokens_seen"));
    json_array_extend(report->history, json_member(state, "log_history"));
    json_array_extend(report->saved_steps, saved_steps_of(state));
    if (!saved_steps_of(state)) find_saved_steps(report);
    json_decref(state);
}

Report *report_open(const Options *options, const char *folder, int64_t steps_done, int64_t total_steps, Error *err) {
    Report *report = NEW(Report, 1);
    *report = (Report){.options = options,
                       .folder = folder,
                       .metrics.name = "metrics.jsonl",
                       .evaluations.name = "evaluations.jsonl",
                       .first_step = steps_done + 1,
                       .step = steps_done,
                       .total_steps = total_steps,
                       .history = json_array(),
                       .saved_steps = json_array(),
                       .on_terminal = terminal_columns(STDOUT_FILENO)};
    if (steps_done) restore_state(report);
    Path runs = in_output(report, "runs");
    const char *events = options->logging_dir ? options->logging_dir : runs.text;
    int64_t first_new_step = steps_done ? steps_done + 1 : 0; /* an evaluation on start has step 0 */
    bool ok = folder_create(folder, err) && file_continue(&report->log, in_output(report, "train.log").text, -1, err) &&
              continue_metrics(report, err) && continue_evaluations(report, err) &&
              (!path_exists(in_output(report, "loss.svg").text) || plot(report, err)) &&
              (!options->tensorboard || tensorboard_open(&report->events, events, first_new_step, err));
    if (ok) return report;
    report_close(report);
    return NULL;
}

void report_close(Report *report) {
    if (!report) return;
    if (report->live.text[0]) putchar('\n');
    fflush(stdout);
    file_close(&report->log);
    file_close(&report->metrics.file);
    file_close(&report->evaluations.file);
    free(report->metrics.unwritten.data);
    free(report->evaluations.unwritten.data);
    file_close(&report->events);
    json_decref(report->history);
    json_decref(report->saved_steps);
    free(report);
}

bool report_restore_logs(Report *report, Error *err) {
    if (!report) return true;
    return file_restore(&report->log, err) && file_restore(&report->metrics.file, err) &&
           file_restore(&report->evaluations.file, err) &&
           (report->options->logging_dir || file_restore(&report->events, err));
}

/* For people */

/* Prints whole lines, and under them the progress line if there is one. */
static void draw(const Report *report, const char *lines) {
    bool live = report->live.text[0];
    printf("%s%s%.*s", live ? "\r\033[K" : "", lines, live ? terminal_columns(STDOUT_FILENO) - 1 : 0,
           report->live.text);
    fflush(stdout);
}

/* Makes whole lines of the text that are safe on a terminal, and adds them to train.log. The caller frees them. */
static char *add_to_log(Report *report, const char *text) {
    Text lines = {0};
    text_append_escaped_lines(&lines, text, (int64_t)strlen(text));
    if (lines.size && !ends_with(lines.data, "\n")) text_append_string(&lines, "\n");
    Error err; /* a disk that fails is reported by the next write that matters */
    file_append(&report->log, lines.data, lines.size, &err);
    return lines.data;
}

void report_say(Report *report, const char *format, ...) {
    if (!report) return;
    Text said = {0};
    va_list args;
    va_start(args, format);
    text_vprintf(&said, format, args);
    va_end(args);
    char *lines = add_to_log(report, said.data);
    draw(report, lines);
    free(said.data);
    free(lines);
}

void report_log_failure(Report *report, const Error *failure) {
    if (report) free(add_to_log(report, failure->text));
}

static Str time_left(const Report *report, const StepReport *step) {
    int64_t timed = step->step - report->first_step; /* the first step warms up, and is left out when it can be */
    double each = timed > 0 ? (clock_seconds() - report->first_step_end) / (double)timed : step->step_seconds;
    int64_t seconds = llround(each * (double)(report->total_steps - step->step));
    return strf("%ld:%02ld:%02ld", seconds / 3600, seconds / 60 % 60, seconds % 60);
}

static double tokens_per_second(const StepReport *step) {
    return (double)step->tokens / fmax(step->step_seconds, 1e-9);
}

static Str progress_line(const Report *report, const StepReport *step, double loss, const char *more) {
    Str peak = step->share_of_peak > 0 ? strf("  %.0f%% of peak", 100 * step->share_of_peak) : (Str){""};
    return strf("step %ld/%ld  loss %.4f%s  %.0f tok/s%s  %s  %s left", step->step, report->total_steps, loss, more,
                tokens_per_second(step), peak.text, human_bytes((double)step->memory_bytes).text,
                time_left(report, step).text);
}

/* For programs */

static bool flush_lines(const Report *report, Lines *lines, Error *err) {
    if (lines->unwritten.size == 0) return true;
    if (!lines->file.path && !file_continue(&lines->file, in_output(report, lines->name).text, 0, err)) return false;
    if (!file_append(&lines->file, lines->unwritten.data, lines->unwritten.size, err)) return false;
    lines->unwritten.size = 0;
    return true;
}

/* Appends the step and its numbers as a line of JSON, and sends them to TensorBoard under the prefix. */
static bool write_numbers(Report *report, Lines *lines, const char *prefix, int64_t step, json_t *numbers, Error *err) {
    json_t *line = json_pack("{sI}", "step", (json_int_t)step);
    json_object_update(line, numbers);
    char *dumped = json_dumps(line, NINE_DIGITS);
    text_printf(&lines->unwritten, "%s\n", dumped);
    free(dumped);
    json_decref(line);
    return flush_lines(report, lines, err) && tensorboard_write(&report->events, prefix, step, numbers, err);
}

static json_t *step_metrics(const StepReport *step, double mean_loss, int64_t skipped_updates) {
    json_t *metrics = json_object();
    set_real(metrics, "loss", mean_loss);
    set_real(metrics, "grad_norm", step->grad_norm);
    set_real(metrics, "learning_rate", step->learning_rate);
    set_integer(metrics, "tokens", step->tokens);
    set_real(metrics, "step_seconds", step->step_seconds);
    set_real(metrics, "epoch", step->epoch);
    set_integer(metrics, "samples", step->samples);
    set_real(metrics, "tokens_per_second", tokens_per_second(step));
    set_real(metrics, "share_of_peak", step->share_of_peak);
    set_integer(metrics, "memory_bytes", step->memory_bytes);
    set_real(metrics, "balance_loss", step->balance_loss);
    set_real(metrics, "expert_load", step->expert_load);
    set_integer(metrics, "skipped_updates", skipped_updates);
    return metrics;
}

static bool log_step(Report *report, const StepReport *step, Error *err) {
    Window window = report->window;
    report->window = (Window){0};
    double loss = window.updates ? window.loss_sum / (double)window.updates : step->loss;
    PairMetrics pairs = step->pairs;
    for (int i = 0; window.updates && i < PAIR_METRICS; i++)
        pairs.of[i] = window.pair_sums.of[i] / (double)window.updates;

    json_t *entry = add_to_history(report, step->step);
    set_real(entry, "loss", loss);
    set_real(entry, "grad_norm", step->grad_norm);
    set_real(entry, "learning_rate", step->learning_rate);
    set_pair_metrics(entry, report->options, &pairs);

    Str more = strf("%s  norm %.3g  lr %.2e%s", describe_pairs(report, &pairs).text, step->grad_norm,
                    step->learning_rate, step->skipped ? "  no update" : "");
    Str line = strf("%s\n", progress_line(report, step, loss, more.text).text);
    if (!report->on_terminal) draw(report, line.text);

    json_t *metrics = step_metrics(step, loss, window.skipped);
    set_pair_metrics(metrics, report->options, &pairs);
    bool ok = write_numbers(report, &report->metrics, "train", step->step, metrics, err) &&
              file_append(&report->log, line.text, strlen(line.text), err);
    json_decref(metrics);
    return ok;
}

bool report_step(Report *report, const StepReport *step, Error *err) {
    if (!report) return true;
    double now = clock_seconds();
    if (step->step == report->first_step) {
        report->first_step_end = now;
        report->next_redraw = report->on_terminal ? now : now + QUIET_SECONDS;
    }
    report->step = step->step;
    report->epoch = step->epoch;
    report->tokens_seen += step->tokens;
    if (step->skipped || !isfinite(step->loss)) {
        report->window.skipped++;
    } else {
        report->window.loss_sum += step->loss;
        for (int i = 0; i < PAIR_METRICS; i++) report->window.pair_sums.of[i] += step->pairs.of[i];
        report->window.updates++;
    }
    bool last = step->step == report->total_steps;
    if (report->on_terminal && (last || now >= report->next_redraw)) {
        report->live = progress_line(report, step, step->loss, describe_pairs(report, &step->pairs).text);
        report->next_redraw = now + 0.1;
        draw(report, "");
    }
    bool due = last || step->step % interval_steps(report->options->logging_steps, report->total_steps) == 0 ||
               (step->step == 1 && report->options->logging_first_step);
    if (!report->on_terminal && (due || now >= report->next_redraw)) {
        if (!due) draw(report, strf("%s\n", progress_line(report, step, step->loss, "").text).text);
        report->next_redraw = now + QUIET_SECONDS;
    }
    return !due || log_step(report, step, err);
}

bool report_evaluation(Report *report, int64_t step, const Evaluation *result, Error *err) {
    if (!report) return true;
    report_say(report, "step %ld/%ld  held-out loss %.4f%s  token_acc %.4f  exact_match %.4f", step,
               report->total_steps, result->loss, describe_pairs(report, &result->pairs).text, result->token_acc,
               result->exact_match);
    json_t *metrics = json_object();
    set_real(metrics, "loss", result->loss);
    set_real(metrics, "token_acc", result->token_acc);
    set_real(metrics, "exact_match", result->exact_match);
    set_pair_metrics(metrics, report->options, &result->pairs);
    add_evaluation(report, step, metrics);
    bool ok = write_numbers(report, &report->evaluations, "eval", step, metrics, err);
    json_decref(metrics);
    return ok && plot(report, err);
}

/* Only keys that transformers' TrainerState has, since it refuses others. */
static json_t *trainer_state(const Report *report) {
    const Options *options = report->options;
    json_t *state = json_object();
    set_real(state, "epoch", report->epoch);
    set_integer(state, "global_step", report->step);
    set_integer(state, "max_steps", report->total_steps);
    set_integer(state, "num_input_tokens_seen", report->tokens_seen);
    set_integer(state, "train_batch_size", options->per_device_train_batch_size);
    set_integer(state, "logging_steps", interval_steps(options->logging_steps, report->total_steps));
    set_integer(state, "eval_steps", interval_steps(options->eval_steps, report->total_steps));
    set_integer(state, "save_steps", interval_steps(options->save_steps, report->total_steps));
    json_t *own = window_to_json(report->window, options);
    if (options->metric_for_best_model) json_object_set(own, "saved_steps", report->saved_steps);
    json_object_set_new(state, "stateful_callbacks", json_pack("{so}", "lockstep", own));
    json_object_set(state, "log_history", report->history);
    return state;
}

Ranking report_ranking(const Report *report) {
    if (!report) return (Ranking){0};
    json_t *state = trainer_state(report);
    Ranking ranking = rank_checkpoints(report->options, state);
    json_decref(state);
    return ranking;
}

/* A checkpoint's own bytes do not depend on where it lies, so only the result's state has the path. */
static void add_best(const Report *report, json_t *state, bool of_result) {
    Ranking ranking = report_ranking(report);
    if (!ranking.best_step) return;
    set_integer(state, "best_global_step", ranking.best_step);
    set_real(state, "best_metric", ranking.best_metric);
    Path best = checkpoint_path(report->folder, ranking.best_step);
    if (of_result && path_exists(best.text))
        json_object_set_new(state, "best_model_checkpoint", json_string(path_shown(best.text).text));
}

static bool sync_if_open(const File *file, Error *err) { return !file->path || file_sync(file, err); }

bool report_sync(Report *report, Error *err) {
    if (!report) return true;
    return flush_lines(report, &report->metrics, err) && sync_if_open(&report->metrics.file, err) &&
           flush_lines(report, &report->evaluations, err) && sync_if_open(&report->evaluations.file, err) &&
           sync_if_open(&report->events, err) && plot(report, err);
}

bool report_save(Report *report, const char *folder, Error *err) {
    if (!report) return true;
    json_t *state = trainer_state(report);
    add_best(report, state, strcmp(folder, report->folder) == 0);
    char *dumped = json_dumps(state, JSON_INDENT(2) | NINE_DIGITS), *whole = format_string("%s\n", dumped);
    bool ok = file_replace(path_join(folder, "trainer_state.json").text, whole, strlen(whole), err);
    free(whole);
    free(dumped);
    json_decref(state);
    return ok;
}
