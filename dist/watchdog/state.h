/* What the watchdog's threads share, and how this rank's status is taken. Only this folder includes it. */
#pragma once
#include <pthread.h>
#include <stdatomic.h>

#include "dist/watchdog/flight.h"
#include "dist/watchdog/watchdog.h"

#define BEAT_SECONDS 0.1 /* between two looks of the monitor */

/* How far this rank is in joining the others and leaving them. Heartbeats travel only while it is JOINED. */
typedef enum { UNWATCHED, JOINING, JOINED, LEAVING } Membership;

typedef struct {
    _Atomic Membership membership;
    atomic_int crash_signal;
    atomic_bool terminated; /* the launcher is ending the job, so this rank reports nothing more */
    atomic_bool urgent;     /* the heartbeat thread has news to send */
    atomic_bool reporting;  /* this rank is the one that reports */

    /* The lock guards the rest, and is held only to copy. Two kinds of reading need none: of what is constant once the
     * rank has joined (n_seen, and the rank, ranks, timeout and host of `own`), and of host_place by the main thread,
     * which alone writes it. */
    pthread_mutex_t lock;
    Status own;
    Place host_place;
    double clock_offset; /* from this process's clock to the job's */
    uint64_t last_progress;
    Path output;
    Str absentees; /* the ranks that did not sign in */
    Error report;  /* this rank's, or one from another node that this node's log would lack */

    Status *seen; /* in rank order: a hub has every rank, and any other rank has the hubs and itself */
    int n_seen;

    struct {
        const DeviceMarks *marks;
        int64_t since; /* the last serial before they were watched */
        bool awaited;
    } device;
} WatchdogState;

extern WatchdogState watchdog;

static inline void state_lock(void) { pthread_mutex_lock(&watchdog.lock); }
static inline void state_unlock(void) { pthread_mutex_unlock(&watchdog.lock); }

/* Brings `own` up to date. The caller holds the lock. */
void status_update(void);
/* Does that, notes it in the flight recorder, and returns a copy. */
Status status_now(void);
/* Says where the host is. Once the job is ending it never returns, so that the records show the scene as it was. */
void status_move_to(const Place *place);
_Noreturn void await_the_end(void);
