#include "dist/watchdog/heartbeat.h"

#include <math.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/progress.h"
#include "dist/launch/launcher.h"
#include "dist/watchdog/roll_call.h"
#include "dist/watchdog/state.h"

_Static_assert(sizeof(Status) <= MOST_POSTED_BYTES, "a status is one small message");

enum { MOST_UNANSWERED = 8 }; /* bounds what piles up for a rank that has stopped */

/* The table of a rank that is no hub. */
enum { FIRST_HUB, ITSELF, LAST_HUB, SHORT_TABLE };

static bool sees_every_rank(void) { return watchdog.n_seen == watchdog.own.ranks; }

int heartbeat_index(int rank) {
    if (sees_every_rank()) return rank;
    if (rank == watchdog.own.rank) return ITSELF;
    return rank == 0 ? FIRST_HUB : LAST_HUB;
}

static int rank_at(int index) {
    if (sees_every_rank()) return index;
    if (index == ITSELF) return watchdog.own.rank;
    return index == FIRST_HUB ? 0 : watchdog.own.ranks - 1;
}

void heartbeat_prepare(World world) {
    state_lock();
    watchdog.own.rank = world.rank;
    watchdog.own.ranks = world.ranks;
    watchdog.own.roll_calls = 1; /* whoever is heard at all has come to the first */
    watchdog.n_seen = is_hub(world.rank, world.ranks) ? world.ranks : SHORT_TABLE;
    watchdog.seen = NEW(Status, watchdog.n_seen);
    for (int i = 0; i < watchdog.n_seen; i++) watchdog.seen[i] = (Status){.rank = rank_at(i), .ranks = world.ranks};
    state_unlock();
}

/* Longer in a large job, so that a hub gets at most about 1,000 messages a second. */
double heartbeat_period_seconds(void) {
    return fmin(fmax(0.25, watchdog.own.ranks / 1000.0), watchdog.own.timeout / 8);
}

static bool is_first_in_another_log(int reporter) {
    Launch own = launched();
    return own.place_in_log == 0 && (reporter < own.world.rank || reporter >= own.world.rank + own.ranks_in_log);
}

static void hear(const Status *status) {
    state_lock();
    if (status->rank == 0) {
        watchdog.own.run = status->run;
        watchdog.own.roll_calls_of_all = status->roll_calls_of_all;
    }
    /* Every clock keeps up with the fastest. */
    watchdog.clock_offset = fmax(watchdog.clock_offset, status->clock - clock_seconds());
    if (status->ending && !watchdog.own.ending && is_first_in_another_log(status->rank))
        error_set(&watchdog.report, "%s", status->error);
    if (status->ending)
        watchdog.own.ending = true;
    else
        watchdog.seen[heartbeat_index(status->rank)] = *status;
    state_unlock();
}

static void tell(const Status *status, int rank) {
    if (rank != status->rank)
        world_wire()->post(rank, status, (int)(offsetof(Status, error) + strlen(status->error) + 1));
}

/* `unanswered` counts, by index, the beats since that rank was last heard. */
static void beat(const Status *status, bool is_news, int *unanswered) {
    for (int i = 0; i < watchdog.n_seen; i++)
        if (is_news || unanswered[i]++ < MOST_UNANSWERED) tell(status, rank_at(i));
}

/* The rank that reports tells every other, so that none of them does. */
static void announce_the_end(Status *status) {
    if (!watchdog.reporting) return;
    snprintf(status->error, sizeof status->error, "%.*s", (int)sizeof status->error - 1, watchdog.report.text);
    for (int rank = 0; rank < status->ranks; rank++) tell(status, rank);
}

void *heartbeat_thread(void *unused) {
    int *unanswered = NEW(int, watchdog.n_seen);
    bool ended = false;
    double next_beat = 0;
    while (watchdog.membership == JOINED || watchdog.urgent) {
        Status status;
        while (world_wire()->poll(&status, sizeof status)) {
            hear(&status);
            unanswered[heartbeat_index(status.rank)] = 0;
        }
        if (watchdog.own.rank == 0) roll_call_count();
        bool is_news = atomic_exchange(&watchdog.urgent, false);
        if (!ended && (is_news || clock_seconds() >= next_beat)) {
            status = status_now();
            ended = status.ending;
            if (ended)
                announce_the_end(&status);
            else
                beat(&status, is_news, unanswered);
            next_beat = clock_seconds() + heartbeat_period_seconds();
        }
        sleep_seconds(roll_call_has_just_begun() ? 0.001 : BEAT_SECONDS / 2);
    }
    free(unanswered);
    return unused;
}
