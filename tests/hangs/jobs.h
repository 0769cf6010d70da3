/* Jobs that are meant to go wrong, and checks on how they end. */
#pragma once
#include "tests/support/support.h"

/* What starts the jobs from now on: mpirun, or lockstep itself, whose ranks then use TCP. */
typedef enum { BY_MPIRUN, BY_ITSELF, STARTERS } Starter;
extern Starter starter;

typedef struct {
    Process process;
    Starter starter;
    int ranks;
    const char *output, *pids; /* folders; under mpirun each rank writes its process id into the second */
} Job;

/* Starts `command` on so many ranks. Its "OUTPUT", if any, stands for job.output. */
Job job_start(int ranks, const char *command);
Job toy_start(int ranks, const char *scene, double timeout, const char *fault);
void job_await_running(const Job *job); /* the toy says when it has made a step */
pid_t job_pid(const Job *job, int rank);
bool is_alive(pid_t pid);
void job_signal_all(const Job *job, int signal);
enum { ANY_STATUS = -1 };
/* Waits for the end, and fails the test if any rank outlives it or the status is another. */
void job_finish(Job *job, int status);

const char *first_line(const char *text);
const char *report_of(const Job *job);              /* all of it; fails unless there is exactly one */
const char *explained(const char *paths);           /* all that `lockstep explain` prints */
void assert_names_only(const char *text, int rank); /* -1: no rank */
void assert_lacks(const char *text, const char *part);
