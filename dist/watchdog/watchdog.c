/* The watchdog as the main thread sees it: saying where it is, failing, starting and finishing. The watching is done by
 * two threads, in heartbeat.c and monitor.c. */
#include "dist/watchdog/watchdog.h"

#include <stdio.h>
#include <sys/time.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/progress.h"
#include "dist/launch/launcher.h"
#include "dist/watchdog/fault.h"
#include "dist/watchdog/heartbeat.h"
#include "dist/watchdog/monitor.h"
#include "dist/watchdog/roll_call.h"
#include "dist/watchdog/signals.h"
#include "dist/watchdog/state.h"

/* Into an array that starts as zeros; a longer string is cut. */
#define COPY(array, string) strncpy(array, string, sizeof(array) - 1)

static Path sign_in_folder;
static pthread_t heartbeat;

/* Failing */

void watchdog_remember(const Error *err) {
    Status *own = &watchdog.own;
    state_lock();
    if (!own->failed) snprintf(own->error, sizeof own->error, "%.*s", (int)sizeof own->error - 1, err->text);
    state_unlock();
}

_Noreturn void watchdog_fail(const Error *err) {
    Status *own = &watchdog.own;
    if (watchdog.membership != JOINED) end_job(format_string("rank %d failed: %s\n", own->rank, err->text), 1);
    watchdog_remember(err);
    state_lock();
    status_update();
    if (!own->failed) {
        own->idle = 0;
        if (watchdog.device.awaited) own->waiting = true; /* aborting NCCL may have moved the marks on */
    }
    own->failed = true;
    watchdog.urgent = true;
    state_unlock();
    await_the_end();
}

static void fail_if_injected(bool due) {
    if (due) watchdog_fail(&(Error){"an error injected by --fault"});
}

static void at_sample_load(void) { fail_if_injected(fault_at_sample_load()); }

/* Where this rank is */

void watchdog_phase(const char *phase, int64_t step) {
    Place place = {.serial = watchdog.host_place.serial, .step = step};
    COPY(place.phase, phase);
    status_move_to(&place);
    fail_if_injected(fault_at_phase(phase, step));
}

void watchdog_enter(const Activity *activity) {
    const Place *before = &watchdog.host_place;
    Place place = {.serial = max64(activity->serial, before->serial),
                   .step = before->step,
                   .stream = activity->stream,
                   .group_size = 1,
                   .inside = true};
    memcpy(place.phase, before->phase, sizeof place.phase);
    COPY(place.kind, activity->kind);
    COPY(place.unit, activity->unit ? activity->unit : "");
    status_move_to(&place); /* in a group of 1 so far, so that a rank which stops here does not count as waiting */
    place.group_size = activity->group.size;
    flight_log(&place);
    fail_if_injected(fault_at_operation(&place));
    if (place.group_size > 1) status_move_to(&place);
}

void watchdog_leave(void) {
    Place place = watchdog.host_place;
    place.inside = false;
    status_move_to(&place);
    flight_log(&place);
}

void watchdog_watch_device(const DeviceMarks *marks) {
    state_lock();
    watchdog.device.marks = marks;
    watchdog.device.since = watchdog.host_place.serial;
    state_unlock();
}

void watchdog_awaiting_device(bool waiting) {
    state_lock();
    watchdog.device.awaited = waiting;
    state_unlock();
}

bool watchdog_record_in(const char *output_folder, Error *err) {
    Status status = status_now();
    if (!flight_open(output_folder, (World){status.rank, status.ranks}, err)) return false;
    state_lock();
    watchdog.output = path_join("", output_folder);
    state_unlock();
    return true;
}

/* Starting and finishing */

static pthread_t start_thread(void *(*function)(void *), void *argument) {
    pthread_t thread;
    if (pthread_create(&thread, NULL, function, argument) != 0)
        end_job(strf("cannot start the watchdog's thread; %s\n", host_memory_remedy("raise `ulimit -u`").text).text, 1);
    pthread_setname_np(thread, "watchdog");
    return thread;
}

static void set_membership(Membership next) {
    state_lock();
    watchdog.membership = next;
    watchdog.own.idle = 0;
    state_unlock();
}

void watchdog_sign_in_at(const char *output_folder) {
    sign_in_folder = path_join("", output_folder ? output_folder : "");
}

static void take_first_status(World world, double stall_seconds) {
    struct timeval now;
    gettimeofday(&now, NULL);
    watchdog.own = (Status){
        .run = now.tv_sec * 1000000 + now.tv_usec, .timeout = stall_seconds, .rank = world.rank, .ranks = world.ranks};
    gethostname(watchdog.own.host, sizeof watchdog.own.host - 1);
    watchdog.clock_offset = -clock_seconds();
}

bool watchdog_start(World *world, double stall_seconds, const char *fault, Error *err) {
    *world = launched().world;
    take_first_status(*world, stall_seconds);
    bool ok = fault_arm(fault, *world, err);
    if (ok && fault) progress_intercept(at_sample_load);
    /* Nothing watches yet, so a fault here is like a rank that never started. */
    if (ok && world->ranks != 1) fail_if_injected(fault_at_phase("launching", 0));

    set_membership(JOINING);
    pthread_detach(start_thread(monitor_thread, NULL));
    if (sign_in_folder.text[0] && launched().by_mpi && world->ranks > 1)
        pthread_detach(start_thread(sign_in_thread, sign_in_folder.text));
    int status = ok ? world_start(world, stall_seconds, err) : EXIT_BAD_INPUT;
    if (status != 0) {
        set_membership(UNWATCHED);
        launch_await_turn();
        if (status == EXIT_JOB_FAILED) end_job(format_string("%s\n", err->text), 1);
        *world = (World){0, 1};
        return false;
    }

    catch_fatal_signals();
    heartbeat_prepare(*world);
    if (world->ranks == 1) set_membership(JOINED); /* it has nobody to wait for */
    watchdog_phase("starting", 0);                 /* before any heartbeat, so a fault here misses the roll call */
    if (world->ranks > 1) {
        set_membership(JOINED);
        heartbeat = start_thread(heartbeat_thread, NULL);
    }
    roll_call(1);
    return true;
}

int watchdog_finish(int status) {
    if (watchdog.membership != JOINED) return status;
    watchdog_phase("finishing", 0);
    roll_call(2);
    state_lock();
    watchdog.own.finished = true;
    watchdog.own.exit_status = status;
    state_unlock();
    status_now();
    flight_flush(watchdog.own.timeout / 2);
    set_membership(LEAVING);
    if (watchdog.own.ranks > 1) {
        pthread_join(heartbeat, NULL);
        world_wire()->stop();
    }
    set_membership(UNWATCHED);
    return status;
}
