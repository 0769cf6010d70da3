/* Ends the whole job, with one report that names the rank at fault, when any rank dies, fails or stops advancing.
 * It is two threads on each rank, with a channel of its own. */
#pragma once
#include <stdint.h>

#include "dist/transport.h"

/* Optional, before the start. If MPI's own start-up hangs, the ranks find out in this folder who is missing. */
void watchdog_sign_in_at(const char *output_folder);
/* After launch(): joins the other ranks under a deadline, takes the roll call, and starts watching. If a rank is absent
 * it says which and exits 3. `fault` is the --fault flag, or NULL. Fails if that flag is bad, or the ranks were started
 * amiss. */
bool watchdog_start(World *world, double stall_seconds, const char *fault, Error *err);
/* Every rank calls this last, with the exit status that they have agreed on, and gets it back. */
int watchdog_finish(int status);
/* For a failure on this rank alone. Reports it once and ends every rank with exit 3. When a collective fails, call this
 * before watchdog_leave(), so that a dead peer is looked for first. */
_Noreturn void watchdog_fail(const Error *err);

/* Keeps the message of an error that the ranks have agreed on in the flight recorder, for `explain`. */
void watchdog_remember(const Error *err);

/* From now on this rank's flight recorder is kept under output_folder/flight, with what it holds so far. */
bool watchdog_record_in(const char *output_folder, Error *err);
/* `phase` is a literal such as "indexing", "loading", "training", "evaluating" or "saving"; steps count from 1. */
void watchdog_phase(const char *phase, int64_t step);

typedef struct {
    int64_t serial;   /* operations issued since start-up, from 1; the same on every rank; 0 outside a plan */
    const char *kind; /* "gather", "forward", "backward", "reduce", "vote", "update", "collect", "write", ... */
    const char *unit; /* "layer.3.experts"; both are copied */
    StreamId stream;
    Group group; /* size 1 unless it is a collective */
} Activity;

/* The host calls these around each operation. Unless the device is watched, the operation runs between the two. */
void watchdog_enter(const Activity *activity);
void watchdog_leave(void);

/* On a GPU the host only queues an operation, and each stream writes its serial here as it starts and finishes it. The
 * host drains both streams before it enters an ON_HOST collective. NULL stops watching, before the memory goes. */
typedef struct {
    volatile int64_t started[STREAMS], finished[STREAMS];
} DeviceMarks;

void watchdog_watch_device(const DeviceMarks *marks);
/* The host is polling its streams, so the marks say where this rank is. */
void watchdog_awaiting_device(bool waiting);
