#include "dist/launch/spawn.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/number.h"

enum { GRACE_SECONDS = 1 }; /* for the others to end by themselves, and for their records to show who went first */

static pid_t parent;
static volatile pid_t *children; /* 0 once it has ended */
static int n_children;
static volatile sig_atomic_t passed_on[NSIG];

static void pass_on(int signal) {
    int saved = errno;
    passed_on[signal] = true;
    for (int i = 0; i < n_children; i++) {
        pid_t child = children[i];
        if (child > 0) kill(child, signal);
    }
    errno = saved;
}

static void kill_all(__attribute__((unused)) int alarm) { pass_on(SIGKILL); }

static void catch_signals(void) {
    static const int signals[] = {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGXCPU};
    for (int i = 0; i < COUNT_OF(signals); i++) sigaction(signals[i], &(struct sigaction){.sa_handler = pass_on}, NULL);
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = kill_all}, NULL);
    signal(SIGPIPE, SIG_IGN);
}

/* As a shell gives it. A rank that was killed could not say so itself. */
static int status_of(int rank, int how) {
    if (WIFEXITED(how)) return WEXITSTATUS(how);
    int signal = WTERMSIG(how);
    if (passed_on[signal]) return signal == SIGKILL ? EXIT_JOB_FAILED : 128 + signal;
    Error err;
    error_set(&err, "rank %d was ended by signal %d (%s)", rank, signal, strsignal(signal));
    return error_report(&err, 128 + signal);
}

static int supervise(int first_rank) {
    int status = 0;
    for (int alive = n_children; alive > 0;) {
        int how;
        pid_t ended = wait(&how);
        for (int i = 0; i < n_children; i++) {
            if (children[i] != ended) continue;
            children[i] = 0;
            alive--;
            if (status != 0) continue;
            status = status_of(first_rank + i, how);
            if (status != 0) alarm(GRACE_SECONDS);
        }
    }
    return status;
}

int spawn_ranks(int count, int first_rank, int lent) {
    parent = getpid();
    children = NEW(pid_t, count);
    signal(SIGCHLD, SIG_DFL);
    sigset_t all, before; /* a signal waits until there are all children to pass it to */
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &before);
    for (; n_children < count; n_children++) {
        pid_t child = fork();
        if (child == 0) {
            prctl(PR_SET_PDEATHSIG, SIGKILL); /* however the parent ends, no rank is left */
            if (getppid() != parent) _exit(EXIT_JOB_FAILED);
            pthread_sigmask(SIG_SETMASK, &before, NULL);
            return n_children;
        }
        if (child < 0) {
            Error err;
            error_set(&err, "cannot start rank %d: %s; raise `ulimit -u`", first_rank + n_children, strerror(errno));
            _exit(error_report(&err, EXIT_JOB_FAILED));
        }
        children[n_children] = child;
    }
    close(lent);
    catch_signals();
    pthread_sigmask(SIG_UNBLOCK, &all, NULL);
    _exit(supervise(first_rank));
}

void spawn_abort(void) {
    if (parent) kill(parent, SIGALRM);
}
