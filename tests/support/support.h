/* What tests share: cmocka, a scratch folder, and ways to run the real program. Tests run from the project's root. */
#pragma once
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#undef fail /* base/error.h has its own; tests use fail_msg */
#undef fail_msg
#define fail_msg(...) (print_error(__VA_ARGS__), print_error("\n"), _fail(__FILE__, __LINE__), abort())

#include <stdlib.h>
#include <sys/types.h>

#include "base/file.h"
#include "dist/wire.h"

/* Strings that these functions return live until the test program ends. */
PRINTF_LIKE(1) const char *string(const char *format, ...);
/* A path that is new on each call and does not exist yet, in a folder that goes when the program ends. */
const char *fresh_path(const char *name);
const char *read_text(const char *path);
void write_text(const char *path, const char *text);

#define assert_ok(succeeded, err)                                                                                      \
    do {                                                                                                               \
        if (!(succeeded)) fail_msg("%s: %s", #succeeded, (err).text);                                                  \
    } while (0)
void assert_contains(const char *text, const char *part);
void assert_near(double got, double want, double tolerance); /* absolute; a NaN fails */

typedef struct {
    pid_t pid;
    const char *command, *out_path, *err_path;
    int status;            /* once finished; 128 + the signal if it was killed */
    const char *out, *err; /* once finished */
} Process;

/* Starts a shell command, with MPI held to shared memory and loopback and with a private cache folder. */
PRINTF_LIKE(1) Process start(const char *format, ...);
/* Waits for it. Past the time limit it is ended and the test fails. */
void finish(Process *process, double seconds);
/* Starts, finishes, and fails the test unless the exit status is `expected`. */
PRINTF_LIKE(2) Process run(int expected, const char *format, ...);

const char *built(const char *name); /* a path in the build folder */
/* The words that start a program on so many ranks: mpirun's, or with MPI=0 a variable. */
const char *launcher(int ranks);
void need_mpi(void); /* skips the test in a build with MPI=0 */
/* The words that start lockstep on so many ranks: with the launcher's if more than one. */
const char *lockstep(int ranks);
