#include "dist/watchdog/state.h"

#include <stdio.h>
#include <unistd.h>

#include "base/progress.h"

WatchdogState watchdog = {.lock = PTHREAD_MUTEX_INITIALIZER, .own = {.ranks = 1}, .host_place = {.phase = "starting"}};

/* A host that awaits its streams, or is in a call to the driver, is wherever its device is. Returns the marks' sum,
 * which grows whenever the device advances. */
static int64_t observe_device(Status *own) {
    int64_t started[STREAMS], finished[STREAMS], sum = 0;
    for (StreamId stream = 0; stream < STREAMS; stream++) {
        finished[stream] = watchdog.device.marks->finished[stream];
        started[stream] = watchdog.device.marks->started[stream];
        sum += started[stream] + finished[stream];
    }
    bool in_driver = watchdog.host_place.inside && watchdog.host_place.stream != ON_HOST;
    if (!watchdog.device.awaited && !in_driver) return sum;
    own->on_device = flight_unfinished(finished, watchdog.device.since, &own->place);
    if (own->on_device) own->place.inside = true;
    own->waiting = own->on_device && own->place.group_size > 1 && started[own->place.stream] >= own->place.serial;
    return sum;
}

void status_update(void) {
    Status *own = &watchdog.own;
    own->clock = clock_seconds() + watchdog.clock_offset;
    own->signal = watchdog.crash_signal;
    if (own->failed || own->ending) return;
    own->place = watchdog.host_place;
    own->waiting = own->place.inside && own->place.group_size > 1;
    own->on_device = false;
    uint64_t progress = progress_ticks();
    if (watchdog.device.marks) progress += observe_device(own);
    if (progress != watchdog.last_progress) own->idle = 0;
    watchdog.last_progress = progress;
    snprintf(own->loading, sizeof own->loading, "%s", progress_oldest_load().text);
}

Status status_now(void) {
    state_lock();
    status_update();
    Status status = watchdog.own;
    flight_note(&status);
    state_unlock();
    return status;
}

_Noreturn void await_the_end(void) {
    for (;;) pause();
}

void status_move_to(const Place *place) {
    state_lock();
    bool ending = watchdog.own.ending;
    watchdog.host_place = *place;
    progress_tick();
    state_unlock();
    if (ending) await_the_end();
}
