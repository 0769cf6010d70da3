/* The program: finds the command, parses its flags, and runs it as one process or on every rank. */
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/console.h"
#include "base/memory.h"
#include "base/number.h"
#include "base/progress.h"
#include "base/version.h"
#include "dist/agree.h"
#include "dist/watchdog/watchdog.h"
#include "tools/commands.h"
#include "train/interrupts.h"

typedef struct {
    const char *name, *arguments, *summary;
    int (*alone)(Options *options);
    int (*on_ranks)(Options *options, World world);
} Command;

#define FILE_AND_FLAGS "[FILE.json] FLAGS"

static const Command COMMANDS[] = {
    {"train", FILE_AND_FLAGS, "Fine-tune a model, on one rank or many", .on_ranks = command_train},
    {"plan", FILE_AND_FLAGS, "Verify a job, and predict its memory and traffic", .alone = command_plan},
    {"data", FILE_AND_FLAGS, "Check and summarise a dataset", .alone = command_data},
    {"eval", FILE_AND_FLAGS, "Measure the loss and the accuracy on held-out data", .on_ranks = command_eval},
    {"generate", FILE_AND_FLAGS, "Answer a question, or a file of them, greedily", .on_ranks = command_generate},
    {"init", FILE_AND_FLAGS, "Write a model with random weights for a config", .on_ranks = command_init},
    {"merge", FILE_AND_FLAGS, "Write a model with --adapters merged into its weights", .on_ranks = command_merge},
    {"tokenize", "FLAGS < FILE.jsonl", "Print the token ids of each line's \"text\"", .alone = command_tokenize},
    {"explain", "PATH...", "Say why a job hung, from its output folder or its logs", .alone = command_explain},
    {"repro", "NAME [FLAGS]", "Reproduce a publicly reported failure", .on_ranks = command_repro},
    {"replay", "RUN FLAGS", "Rerun one step of the run in an output folder", .on_ranks = command_replay},
    {"selftest", "[KERNEL...] FLAGS", "Test this machine's kernels and links", .on_ranks = command_selftest},
};

static int list_commands(FILE *stream, int status) {
    fprintf(stream,
            "lockstep fine-tunes vision-language models under ZeRO-3, with every collective planned ahead.\n\n");
    for (int i = 0; i < COUNT_OF(COMMANDS); i++)
        fprintf(stream, "  lockstep %-8s %-19s %s\n", COMMANDS[i].name, COMMANDS[i].arguments, COMMANDS[i].summary);
    fprintf(stream,
            "\n`lockstep COMMAND --help` lists a command's flags, and `lockstep --version` names this build.\n");
    return status;
}

static int print_help(const Command *command) {
    Text text = {0};
    text_printf(&text, "Usage: lockstep %s %s\n%s.\n", command->name, command->arguments, command->summary);
    options_help(command->name, &text);
    fputs(text.data, stdout);
    free(text.data);
    return 0;
}

static int run_alone(const Command *command, Options *options, bool parsed, Error *err) {
    if (!parsed || !options_for_ranks(options, (int)options->world_size, err)) return error_report(err, EXIT_BAD_INPUT);
    progress_enable_display();
    return command->alone(options);
}

static bool can_use_many_ranks(const Command *command, const Options *options) {
    return command->on_ranks == command_train || command->on_ranks == command_eval ||
           command->on_ranks == command_selftest || options->live;
}

/* A rank whose flags are bad still joins the others, so that none waits for it and the error is said once. A node does
 * not: the bad flag may be the one that says where to join. */
static int run_on_ranks(const Command *command, Options *options, bool parsed, Error *err) {
    World world;
    Error start_err;
    const NodeFlags *nodes = can_use_many_ranks(command, options) ? &options->nodes : NULL;
    if (!parsed && stands_for_a_node(nodes)) return error_report(err, EXIT_BAD_INPUT);
    if (!launch(nodes, &start_err)) return error_report(&start_err, EXIT_BAD_INPUT);
    console_stop_waiting(); /* or the watchdog would take a paused reader for a stall */
    watchdog_sign_in_at(options->output_dir);
    if (!watchdog_start(&world, options->stall_timeout, options->fault, &start_err))
        return error_report(&start_err, EXIT_BAD_INPUT);
    if (!agree(world, parsed && options_for_ranks(options, world.ranks, err), err))
        return watchdog_finish(report_agreed(world, err, EXIT_BAD_INPUT));
    if (world.rank == 0) progress_enable_display();
    return watchdog_finish(command->on_ranks(options, world));
}

static int report_lost_output(const char *cause, const char *comfort, int status) {
    console_note("lockstep: cannot write to standard output: %s%s\n", cause, comfort);
    console_drain(1);
    return status;
}

/* What these commands print is their result. */
static int finish_output(int status) {
    while (!console_drain(1)) continue;
    if (status != 0 || !console_failure()) return status;
    return report_lost_output(strerror(console_failure()), "", EXIT_JOB_FAILED);
}

/* What `train` prints is a copy of train.log. A reader that has left or stays away does not make the run a failure. */
static int finish_training_output(int status) {
    enum { MOST_SECONDS = 60 };
    static const char comfort[] = ". That did not affect the run, and train.log has every line";
    for (int waited = 1; !console_drain(1); waited++)
        if (waited == MOST_SECONDS || signal_is_pending())
            return report_lost_output("it, or standard error, is not being read", comfort, status);
    int cause = console_failure();
    if (status != 0 || !cause) return status;
    bool reader_left = cause == EPIPE || cause == EIO || cause == EBADF || cause == ECONNRESET;
    return report_lost_output(strerror(cause), comfort, reader_left ? 0 : EXIT_JOB_FAILED);
}

static int run(const Command *command, int argc, char **argv) {
    Options options;
    Error err;
    bool parsed = options_parse(&options, command->name, argc, argv, &err);
    bool asked_for_help = options.help;
    /* NCCL then tells of a fault as it meets it, but on standard output. No thread that reads this has started yet. */
    if (command->on_ranks == command_train) setenv("NCCL_DEBUG", "WARN", false);
    int status;
    if (asked_for_help)
        status = print_help(command);
    else if (command->alone)
        status = run_alone(command, &options, parsed, &err);
    else
        status = run_on_ranks(command, &options, parsed, &err);
    options_free(&options);
    if (command->on_ranks == command_train && !asked_for_help) return finish_training_output(status);
    return finish_output(status);
}

/* Jansson would report a lack of memory as a fault of the file. */
static void *allocate_for_json(size_t bytes) { return reallocate(NULL, 1, (int64_t)bytes); }

int main(int argc, char **argv) {
    console_open();
    signal(SIGXFSZ, SIG_IGN); /* the write then fails, with a message */
    json_set_alloc_funcs(allocate_for_json, free);
    if (argc == 2 && strcmp(argv[1], "--version") == 0) {
        printf("lockstep %s\n", build_identity());
        return 0;
    }
    if (strcmp(program_invocation_short_name, "train") == 0) return run(&COMMANDS[0], argc - 1, argv + 1);
    if (argc < 2) return list_commands(stderr, EXIT_BAD_INPUT);
    if (strcmp(argv[1], "--help") == 0 || strcmp(argv[1], "-h") == 0 || strcmp(argv[1], "help") == 0)
        return list_commands(stdout, 0);
    for (int i = 0; i < COUNT_OF(COMMANDS); i++)
        if (strcmp(argv[1], COMMANDS[i].name) == 0) return run(&COMMANDS[i], argc - 2, argv + 2);
    fprintf(stderr, "lockstep: '%s' is not a command; put one of these first\n\n", escaped(argv[1]).text);
    return list_commands(stderr, EXIT_BAD_INPUT);
}
