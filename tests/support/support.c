#include "tests/support/support.h"

#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/number.h"
#include "base/progress.h"

static char scratch[] = "/tmp/lockstep-test-XXXXXX";
static char **kept; /* reachable, so that the leak checker leaves them alone */
static int n_kept;

static const char *keep(char *text) {
    APPEND(kept, n_kept, text);
    return text;
}

static const char *keep_formatted(const char *format, va_list args) {
    char *text;
    if (vasprintf(&text, format, args) < 0) abort();
    return keep(text);
}

#define FORMATTED(result, format)                                                                                      \
    va_list args;                                                                                                      \
    va_start(args, format);                                                                                            \
    const char *const result = keep_formatted(format, args); /* NOLINT(bugprone-macro-parentheses) */                  \
    va_end(args)

const char *string(const char *format, ...) {
    FORMATTED(text, format);
    return text;
}

static void remove_scratch(void) {
    Error err;
    file_intercept(NULL);
    if (!getenv("LOCKSTEP_KEEP_SCRATCH")) path_remove(scratch, &err);
}

const char *fresh_path(const char *name) {
    static int count;
    if (count++ == 0) {
        assert_non_null(mkdtemp(scratch));
        atexit(remove_scratch);
    }
    return string("%s/%d-%s", scratch, count, name);
}

const char *read_text(const char *path) {
    Text text = {0};
    Error err;
    assert_ok(file_read_all(path, 1 << 30, &text, &err), err);
    return keep(text.data);
}

void write_text(const char *path, const char *text) {
    Error err;
    assert_ok(folder_create(path_parent(path).text, &err) && file_write_all(path, text, strlen(text), &err), err);
}

void assert_contains(const char *text, const char *part) {
    if (!strstr(text, part)) fail_msg("\"%s\" is not in:\n%s", part, text);
}

void assert_near(double got, double want, double tolerance) {
    if (!(fabs(got - want) <= tolerance)) fail_msg("%.9g is not within %g of %.9g", got, tolerance, want);
}

static void set_environment(const char *temporary) {
    static const char *const settings[][2] = {
        {"OMP_NUM_THREADS", "1"},
        {"OMPI_ALLOW_RUN_AS_ROOT", "1"},
        {"OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"},
        {"OMPI_MCA_pml", "ob1"},
        {"OMPI_MCA_btl", "self,vader"},
        {"OMPI_MCA_oob_tcp_if_include", "lo"},
        {"OMPI_MCA_mpi_yield_when_idle", "1"},
    };
    for (int i = 0; i < COUNT_OF(settings); i++) setenv(settings[i][0], settings[i][1], 1);
    /* Launchers that start together otherwise race for one folder. */
    if (mkdir(temporary, 0700) == 0) setenv("OMPI_MCA_orte_tmpdir_base", temporary, 1);
    setenv("XDG_CACHE_HOME", path_join(scratch, "cache").text, 1);
}

Process start(const char *format, ...) {
    FORMATTED(command, format);
    Process process = {.command = command, .out_path = fresh_path("stdout"), .err_path = fresh_path("stderr")};
    write_text(process.out_path, "");
    write_text(process.err_path, "");
    fflush(NULL);
    process.pid = fork();
    assert_true(process.pid >= 0);
    if (process.pid > 0) return process;
    setpgid(0, 0);
    set_environment(string("%s.mpi", process.out_path));
    if (freopen("/dev/null", "r", stdin) && freopen(process.out_path, "w", stdout) &&
        freopen(process.err_path, "w", stderr))
        execl("/bin/sh", "sh", "-c", command, (char *)NULL);
    _exit(127);
}

void finish(Process *process, double seconds) {
    int status = 0;
    for (double deadline = clock_seconds() + seconds; waitpid(process->pid, &status, WNOHANG) == 0;
         sleep_seconds(0.002)) {
        if (clock_seconds() < deadline) continue;
        kill(-process->pid, SIGTERM); /* first, so that mpirun ends its ranks */
        sleep_seconds(3);
        kill(-process->pid, SIGKILL);
        waitpid(process->pid, &status, 0);
        fail_msg("still running after %g s: %s\n%s", seconds, process->command, read_text(process->err_path));
    }
    process->status = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
    process->out = read_text(process->out_path);
    process->err = read_text(process->err_path);
}

Process run(int expected, const char *format, ...) {
    FORMATTED(command, format);
    Process process = start("%s", command);
    finish(&process, 300);
    if (process.status != expected)
        fail_msg("exit %d, expected %d: %s\n%s%s", process.status, expected, command, process.out, process.err);
    return process;
}

const char *built(const char *name) {
    const char *folder = getenv("LOCKSTEP_BUILD");
    return string("%s/%s", folder ? folder : keep(realpath("build", NULL)), name);
}

const char *launcher(int ranks) {
    if (!HAS_MPI) return string("env NPROC_PER_NODE=%d", ranks);
    return string("env OMPI_MCA_orte_execute_quiet=1 mpirun --oversubscribe --bind-to none -np %d", ranks);
}

void need_mpi(void) {
    if (!HAS_MPI) skip();
}

const char *lockstep(int ranks) {
    return ranks == 1 ? built("lockstep") : string("%s %s", launcher(ranks), built("lockstep"));
}
