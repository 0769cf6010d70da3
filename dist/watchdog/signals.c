#include "dist/watchdog/signals.h"

#include <signal.h>
#include <unistd.h>

#include "base/progress.h"
#include "dist/launch/launcher.h"
#include "dist/watchdog/state.h"

static struct sigaction earlier_actions[NSIG];

/* A launcher sends SIGTERM to those that survive a rank. They linger, so that their records end clearly after its. */
static void linger(int terminate) {
    watchdog.terminated = true;
    sleep(1);
    signal(terminate, SIG_DFL);
    raise(terminate);
    _exit(128 + terminate); /* a container's first process survives its own signal */
}

static void note_crash(int signal, siginfo_t *info, __attribute__((unused)) void *context) {
    watchdog.crash_signal = signal;
    sleep_seconds(2.5 * BEAT_SECONDS); /* the monitor records it, with the sample being loaded */
    sigaction(signal, &earlier_actions[signal], NULL);
    if (info->si_code <= 0) raise(signal); /* a faulting instruction raises it again by itself */
}

void catch_fatal_signals(void) {
    static const int crashes[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT};
    struct sigaction action = {.sa_sigaction = note_crash, .sa_flags = SA_SIGINFO | SA_ONSTACK};
    for (int i = 0; i < COUNT_OF(crashes); i++) sigaction(crashes[i], &action, &earlier_actions[crashes[i]]);
    if (launched().world.ranks > 1) signal(SIGTERM, linger);
}
