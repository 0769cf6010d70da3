#include "tests/hangs/jobs.h"

#include <ctype.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>

#include "base/progress.h"

Starter starter = HAS_MPI ? BY_MPIRUN : BY_ITSELF;

Job job_start(int ranks, const char *command) {
    Job job = {.starter = ranks > 1 ? starter : BY_MPIRUN,
               .ranks = ranks,
               .output = fresh_path("out"),
               .pids = fresh_path("pids")};
    const char *output = strstr(command, "OUTPUT");
    if (output) command = string("%.*s%s%s", (int)(output - command), command, job.output, output + strlen("OUTPUT"));
    if (job.starter == BY_ITSELF) {
        job.process = start("NPROC_PER_NODE=%d exec %s", ranks, command);
        return job;
    }
    const char *launcher = ranks > 1 ? string("mpirun --oversubscribe --bind-to none -np %d", ranks) : "";
    job.process = start("mkdir %s && exec %s sh -c 'echo $$ > %s/${OMPI_COMM_WORLD_RANK:-0}; exec %s'", job.pids,
                        launcher, job.pids, command);
    return job;
}

Job toy_start(int ranks, const char *scene, double timeout, const char *fault) {
    return job_start(ranks, string("%s %s %g OUTPUT %s", built("tests/hangs/toy"), scene, timeout, fault ? fault : ""));
}

void job_await_running(const Job *job) {
    for (double deadline = clock_seconds() + 60; !path_exists(string("%s/running", job->output)); sleep_seconds(0.02))
        if (clock_seconds() > deadline) fail_msg("it never ran: %s", read_text(job->process.err_path));
}

static pid_t child_of(pid_t parent, int index) {
    char *list = (char *)run(0, "cat /proc/%d/task/%d/children", parent, parent).out;
    pid_t child = 0;
    for (int i = 0; i <= index; i++) child = (pid_t)strtol(list, &list, 10);
    return child;
}

pid_t job_pid(const Job *job, int rank) {
    if (job->starter == BY_ITSELF) return child_of(job->process.pid, rank);
    const char *path = string("%s/%d", job->pids, rank);
    return path_exists(path) ? (pid_t)strtol(read_text(path), NULL, 10) : 0;
}

void job_signal_all(const Job *job, int signal) {
    for (int rank = job->ranks - 1; rank >= 0; rank--) { /* downwards, since one that dies leaves its parent's list */
        pid_t pid = job_pid(job, rank);
        assert_true(pid > 0 && kill(pid, signal) == 0);
    }
}

bool is_alive(pid_t pid) {
    char state = 'Z';
    FILE *file = fopen(string("/proc/%d/stat", pid), "r");
    if (!file) return false;
    bool read = fscanf(file, "%*d (%*[^)]) %c", &state) == 1;
    fclose(file);
    return read && state != 'Z' && state != 'X';
}

void job_finish(Job *job, int status) {
    Process *process = &job->process;
    finish(process, 90);
    double deadline = clock_seconds() + 3;
    if (job->starter == BY_ITSELF && kill(-process->pid, 0) == 0)
        fail_msg("a rank outlived the job: %s", process->command);
    for (int rank = 0; rank < job->ranks && job->starter == BY_MPIRUN; rank++)
        for (; is_alive(job_pid(job, rank)); sleep_seconds(0.02))
            if (clock_seconds() > deadline) fail_msg("rank %d outlived the job: %s", rank, process->command);
    if (status != ANY_STATUS && process->status != status)
        fail_msg("exit %d, expected %d: %s\n%s", process->status, status, process->command, process->err);
}

const char *first_line(const char *text) { return string("%.*s", (int)strcspn(text, "\n"), text); }

const char *report_of(const Job *job) {
    const char *report = NULL, *err = job->process.err;
    for (const char *at = strstr(err, "lockstep: "); at; at = strstr(at + 1, "lockstep: ")) {
        if (starts_with(at, "lockstep: --fault ") && strstr(first_line(at), " fires at ")) continue;
        if (at > err && at[-1] == '.') continue; /* the name of TensorBoard's file ends so */
        if (report) fail_msg("more than one report: %s\n%s", job->process.command, err);
        report = at + strlen("lockstep: ");
    }
    if (!report) fail_msg("no report: %s\n%s", job->process.command, err);
    const char *banner = strstr(report, "\n-----"); /* mpirun's own notice */
    return banner ? string("%.*s", (int)(banner - report), report) : report;
}

const char *explained(const char *paths) { return run(0, "%s explain %s", lockstep(1), paths).out; }

void assert_names_only(const char *text, int rank) {
    bool named = rank < 0;
    for (const char *at = strstr(text, "rank "); at; at = strstr(at + 1, "rank ")) {
        if (!isdigit((unsigned char)at[5])) continue;
        if (strtol(at + 5, NULL, 10) != rank) fail_msg("a rank other than %d is named in:\n%s", rank, text);
        named = true;
    }
    if (!named) fail_msg("rank %d is not named in:\n%s", rank, text);
}

void assert_lacks(const char *text, const char *part) {
    if (strstr(text, part)) fail_msg("\"%s\" is in:\n%s", part, text);
}
