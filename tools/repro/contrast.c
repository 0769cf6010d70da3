/* lockstep on a scenario's input: the real `lockstep train`, on real ranks of this machine. */
#include <ctype.h>
#include <fcntl.h>
#include <math.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/progress.h"
#include "dist/launch/socket.h"
#include "tools/repro/repro.h"

/* What befalls the last node. To the others, one that is frozen looks as if its link were cut. */
typedef enum { NO_MISHAP, NEVER_COMES, FREEZES } Mishap;

typedef struct {
    const char *name; /* of its output folder */
    const char *fault;
    Mishap mishap;
} Attempt;

static Path in_scratch(const Scenario *s, const char *name) { return path_join(s->scratch.text, name); }

static Path metrics_of(const Scenario *s, Attempt attempt) {
    return in_scratch(s, strf("%s/metrics.jsonl", attempt.name).text);
}

static Path stream_of(const Scenario *s, int node, int descriptor) {
    return in_scratch(s, strf("%d.%d", node, descriptor).text);
}

/* Returns its process id, or -1. */
static pid_t start_process(const Scenario *s, int node, char **words, bool leads_group) {
    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    for (int out = STDOUT_FILENO; out <= STDERR_FILENO; out++)
        posix_spawn_file_actions_addopen(&files, out, stream_of(s, node, out).text, O_WRONLY | O_CREAT | O_TRUNC, 0600);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    if (leads_group) posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
    pid_t child;
    if (posix_spawn(&child, words[0], &files, &attributes, words, environ) != 0) child = -1;
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&files);
    return child;
}

static pid_t start_node(const Scenario *s, Attempt attempt, int node, int port) {
    Path program = {""};
    if (readlink("/proc/self/exe", program.text, sizeof program.text - 1) < 0) return -1;
    char *words[16] = {format_string("%s", program.text), format_string("train")}, **next = words + 2;
    *next++ = format_string("%s", in_scratch(s, "flags.json").text);
    *next++ = format_string("--model_name_or_path=%s", s->options.model_name_or_path);
    *next++ = format_string("--output_dir=%s", in_scratch(s, attempt.name).text);
    *next++ = format_string("--gradient_accumulation_steps=%d", s->packs);
    *next++ = format_string("--nproc_per_node=%d", s->ranks / s->nodes);
    *next++ = format_string("--nnodes=%d", s->nodes);
    *next++ = format_string("--node_rank=%d", node);
    *next++ = format_string("--master_port=%d", port);
    if (attempt.fault) *next++ = format_string("--fault=%s", attempt.fault);
    if (attempt.fault || attempt.mishap) *next++ = format_string("--stall_timeout=3");
    if (attempt.mishap == FREEZES) *next++ = format_string("--max_steps=1000000");
    pid_t child = start_process(s, node, words, attempt.mishap == FREEZES && node == s->nodes - 1);
    while (next > words) free(*--next);
    return child;
}

/* Returns the first node's exit status, or -1 if it could not be started. Its own watchdog bounds the wait. */
static int train(const Scenario *s, Attempt attempt) {
    int count = s->nodes - (attempt.mishap == NEVER_COMES), port = s->nodes > 1 ? free_port() : 0, status = 0;
    pid_t *nodes = NEW(pid_t, count);
    for (int node = 0; node < count; node++) nodes[node] = start_node(s, attempt, node, port);
    pid_t first = nodes[0], to_freeze = attempt.mishap == FREEZES ? nodes[count - 1] : -1;
    while (first > 0 && waitpid(first, &status, WNOHANG) == 0) {
        struct stat metrics;
        if (to_freeze > 0 && stat(metrics_of(s, attempt).text, &metrics) == 0 && metrics.st_size > 0)
            kill(-to_freeze, SIGSTOP);
        progress_tick();
        sleep_seconds(0.02);
    }
    if (to_freeze > 0) kill(-to_freeze, SIGKILL);
    for (int node = 1; node < count; node++)
        if (nodes[node] > 0) waitpid(nodes[node], NULL, 0);
    free(nodes);
    if (first < 0) return -1;
    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

/* The length of a measured time, such as " for 3 s", at the start of the text, or 0. */
static int length_of_time(const char *text) {
    int length = 0;
    if (sscanf(text, "%*1[ ]%*[a-z] %*[0-9] s%n", &length) == EOF) return 0;
    return isalpha((unsigned char)text[length]) ? 0 : length;
}

/* So that the output repeats. */
static void print_without_times(const char *line) {
    while (*line) {
        int length = length_of_time(line);
        if (length == 0) putchar(*line);
        line += max64(length, 1);
    }
}

/* The lines of a file that start with `prefix`, but for --fault's own. */
static bool print_lines(Path path, const char *prefix, Error *err) {
    Text text = {0};
    bool ok = file_read_all(path.text, 1 << 28, &text, err);
    for (char *rest = text.data; ok && rest;) {
        const char *line = strsep(&rest, "\n");
        if (!line[0] || !starts_with(line, prefix) || strstr(line, " fires at ")) continue;
        printf("    ");
        print_without_times(line);
        putchar('\n');
    }
    free(text.data);
    return ok;
}

static bool print_losses(Path metrics, Error *err) {
    Text text = {0};
    bool ok = file_read_all(metrics.text, 1 << 28, &text, err);
    printf("    Loss at each step:");
    for (char *rest = text.data; ok && rest;) {
        json_t *line = json_loads(strsep(&rest, "\n"), 0, NULL);
        json_t *loss = json_object_get(line, "loss");
        if (loss) printf(" %.3f", json_is_number(loss) ? json_number_value(loss) : NAN);
        json_decref(line);
    }
    printf("\n");
    free(text.data);
    return ok;
}

/* Only whom the report names, since its port and its step differ each time. */
static bool print_culprit(Path errors, Error *err) {
    Text text = {0};
    bool ok = file_read_all(errors.text, 1 << 28, &text, err);
    char *report = ok && text.data ? strstr(text.data, "lockstep: ") : NULL;
    if (report) {
        char *port = strstr(report, " to port ");
        int length = (int)min64(strcspn(report, ";\n"), port ? port - report : text.size);
        printf("    ");
        print_without_times(strf("%.*s ...\n", length, report).text);
    }
    free(text.data);
    return ok && print_lines(errors, "The fault is on ", err);
}

static bool show(const Scenario *s, Attempt attempt, Error *err) {
    static const char *const mishaps[] = {"", ", of which the last never comes,",
                                          ", of which the last is cut off after a step,"};
    int status = train(s, attempt);
    if (status < 0) return fail(err, "cannot start `lockstep train`");
    printf("  `lockstep train%s%s` on %d rank%s%s%s exits %d:\n", attempt.fault ? " --fault " : "",
           attempt.fault ? attempt.fault : "", s->ranks, s->ranks == 1 ? "" : "s",
           s->nodes > 1 ? strf(" of %d nodes", s->nodes).text : "", mishaps[attempt.mishap], status);
    Path output = stream_of(s, 0, STDOUT_FILENO), errors = stream_of(s, 0, STDERR_FILENO);
    if (attempt.mishap) return print_culprit(errors, err);
    if (status == 0 && !(print_lines(output, "Plan ", err) && print_losses(metrics_of(s, attempt), err))) return false;
    return print_lines(errors, status == 0 || status == EXIT_JOB_FAILED ? "lockstep: " : "", err);
}

bool run_lockstep(const Scenario *s, Error *err) {
    printf("\nlockstep on the same input\n");
    fflush(stdout);
    launch_forget();
    setenv("LOCKSTEP_LISTEN_ADDR", LOOPBACK, true);
    return json_write(in_scratch(s, "flags.json").text, s->flags, err) && show(s, (Attempt){.name = "out"}, err) &&
           (!s->fault || show(s, (Attempt){.name = "faulty", .fault = s->fault}, err)) &&
           (s->nodes == 1 || (show(s, (Attempt){.name = "absent", .mishap = NEVER_COMES}, err) &&
                              show(s, (Attempt){.name = "cut", .mishap = FREEZES}, err)));
}
