/* A job with no model, for testing the transport and the watchdog: toy SCENE TIMEOUT FOLDER [FAULT] */
#include <assert.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "base/file.h"
#include "base/memory.h"
#include "base/progress.h"
#include "base/random.h"
#include "dist/launch/launcher.h"
#include "dist/watchdog/watchdog.h"

static World world;
static int64_t serial;
static double timeout;
static const char *folder;
static Error err;

static Group everyone(void) { return (Group){world.ranks, 1}; }
static bool is_last(void) { return world.rank == world.ranks - 1; }
static void must(bool ok) {
    if (!ok) watchdog_fail(&err);
}

static void enter(const char *kind, const char *unit, StreamId stream, Group group) {
    watchdog_enter(&(Activity){.serial = ++serial, .kind = kind, .unit = unit, .stream = stream, .group = group});
}

static void gather(const char *unit, int64_t bytes) {
    char *parts = NEW(char, world.ranks *bytes);
    enter("gather", unit, ON_HOST, everyone());
    must(host_transport()->all_gather(parts, bytes, everyone(), NULL, &err));
    watchdog_leave();
    free(parts);
}

static void step(int64_t number) {
    watchdog_phase("training", number);
    progress_loading("toy.jsonl", number);
    progress_loading(NULL, 0);
    gather("layer.0", 100000);
    enter("forward", "layer.0", ON_COMPUTE, (Group){1, 1});
    sleep_seconds(0.002);
    watchdog_leave();
    gather("loss", 8);
}

static void three_steps(void) {
    for (int i = 1; i <= 3; i++) step(i);
}

static void endless(void) {
    step(1);
    if (world.rank == 0) must(file_write_all(path_join(folder, "running").text, "yes", 3, &err));
    for (int64_t i = 2;; i++) step(i);
}

static uint8_t byte_of(int from, int to, int64_t at) { return (uint8_t)random_key(from * 1000 + to, at); }

static void fill(uint8_t *bytes, int64_t size, int from, int to) {
    for (int64_t i = 0; i < size; i++) bytes[i] = byte_of(from, to, i);
}

static void expect(const uint8_t *bytes, int64_t size, int from, int to) {
    for (int64_t i = 0; i < size; i++) must(bytes[i] == byte_of(from, to, i) || fail(&err, "a wrong byte came"));
    progress_tick();
}

static void check_group(Group group, int64_t bytes) {
    int64_t stride = bytes + 3;
    uint8_t *sent = NEW(uint8_t, group.size * stride), *parts = NEW(uint8_t, group.size * bytes);
    fill(parts + group_index(group, world.rank) * bytes, bytes, world.rank, 0);
    must(host_transport()->all_gather(parts, bytes, group, NULL, &err));
    for (int i = 0; i < group.size; i++) {
        expect(parts + i * bytes, bytes, group_rank(group, world.rank, i), 0);
        fill(sent + i * stride, bytes, world.rank, group_rank(group, world.rank, i));
    }
    must(host_transport()->all_to_all(sent, stride, parts, bytes, group, NULL, &err));
    for (int i = 0; i < group.size; i++) expect(parts + i * bytes, bytes, group_rank(group, world.rank, i), world.rank);
    free(sent);
    free(parts);
}

static void check_collect(int root) {
    int64_t *sizes = NEW(int64_t, world.ranks), *offsets = NEW(int64_t, world.ranks);
    uint8_t mine[64], *all = NEW(uint8_t, world.ranks * sizeof mine);
    for (int r = 0; r < world.ranks; r++) {
        sizes[r] = (r + root) % 3 * 31;
        offsets[r] = (world.ranks - 1 - r) * 64;
    }
    fill(mine, sizeof mine, world.rank, root);
    must(host_gather_to_root(root, mine, all, sizes, offsets, &err));
    for (int r = 0; r < world.ranks && world.rank == root; r++) expect(all + offsets[r], sizes[r], r, root);
    free(sizes);
    free(offsets);
    free(all);
}

static void collectives(void) {
    for (int size = 1; size <= world.ranks; size++)
        for (int stride = 1; size * stride <= world.ranks; stride++)
            for (int64_t bytes = 0; world.ranks % (size * stride) == 0 && bytes < 100000; bytes = bytes * 300 + 1)
                check_group((Group){size, stride}, bytes);
    if (world.ranks < 8) check_group(everyone(), (4 << 20) + 5); /* more than one piece */
    for (int root = 0; root < world.ranks; root++) check_collect(root);
}

static void lone_work(void) {
    watchdog_phase("saving", 1);
    for (double end = clock_seconds() + 2.5 * timeout; is_last() && clock_seconds() < end; progress_tick())
        sleep_seconds(timeout / 5);
    three_steps();
}

static void long_transfer(void) {
    double began = clock_seconds();
    gather("layer.0", 32 << 20);
    if (world.rank == 0) printf("%f\n", clock_seconds() - began);
}

static void dead_link(void) {
    enter("reduce", "layer.7", ON_HOST, everyone());
    for (;;) pause();
}

static void divergence(void) { gather(is_last() ? "loss" : "layer.0", is_last() ? 8 : 800); }

static void early_return(void) {
    if (!is_last()) step(1);
}

/* The last rank has stopped, and the others' collective fails. */
static void broken_collective(void) {
    three_steps();
    if (is_last()) raise(SIGSTOP);
    enter("reduce", "layer.7", ON_HOST, everyone());
    must(fail(&err, "connection reset"));
}

static void segfault(void) {
    three_steps();
    progress_loading("toy.jsonl", 41);
    if (is_last()) raise(SIGSEGV);
    step(4);
}

/* Every host queues the same three operations and waits. Only the marks tell the ranks apart. */
static void on_device(bool last_is_in_kernel) {
    static DeviceMarks marks;
    watchdog_watch_device(&marks);
    watchdog_phase("training", 1);
    enter("backward", "layer.5", ON_COMPUTE, (Group){1, 1});
    watchdog_leave();
    enter("reduce", "layer.5", ON_TRANSFER, everyone());
    watchdog_leave();
    enter("update", "", ON_COMPUTE, (Group){1, 1});
    watchdog_leave();
    marks.started[ON_COMPUTE] = serial - 2;
    if (!(last_is_in_kernel && is_last())) {
        marks.finished[ON_COMPUTE] = serial - 2;
        marks.started[ON_TRANSFER] = serial - 1;
    }
    watchdog_awaiting_device(true);
    for (;;) pause();
}

static void hung_kernel(void) { on_device(true); }
static void hung_device_link(void) { on_device(false); }

/* Prints the seconds that the watchdog adds to an operation, and the share of a core that its threads take. */
static void cost(void) {
    enum { OPERATIONS = 1000000 };
    struct timespec cpu[3];
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &cpu[0]);
    for (int i = 0; i < OPERATIONS; i++) {
        enter("gather", "layer.12.experts", ON_HOST, everyone());
        watchdog_leave();
    }
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &cpu[1]);
    sleep_seconds(10);
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &cpu[2]);
    double seconds[2];
    for (int i = 0; i < 2; i++)
        seconds[i] = (double)(cpu[i + 1].tv_sec - cpu[i].tv_sec) + 1e-9 * (double)(cpu[i + 1].tv_nsec - cpu[i].tv_nsec);
    printf("rank %d: %.0f ns an operation, %.2f%% of a core\n", world.rank, seconds[0] / OPERATIONS * 1e9,
           seconds[1] * 10);
}

static void ignore(int signal) { (void)signal; }

int main(int argc, char **argv) {
#define SCENE(name)                                                                                                    \
    { #name, name }
    static const struct {
        const char *name;
        void (*play)(void);
    } scenes[] = {SCENE(three_steps), SCENE(endless),       SCENE(collectives),
                  SCENE(lone_work),   SCENE(long_transfer), SCENE(dead_link),
                  SCENE(divergence),  SCENE(early_return),  SCENE(broken_collective),
                  SCENE(segfault),    SCENE(hung_kernel),   SCENE(hung_device_link),
                  SCENE(cost)};
    assert(argc >= 4);
    timeout = strtod(argv[2], NULL);
    folder = argv[3];
    watchdog_sign_in_at(folder);
    if (!launch(&NO_NODE_FLAGS, &err) || !watchdog_start(&world, timeout, argv[4], &err))
        return error_report(&err, EXIT_BAD_INPUT);
    signal(SIGTERM, ignore); /* as the trainer does, to save first */
    must(watchdog_record_in(folder, &err));
    gather("flags", 8);
    for (int i = 0; i < COUNT_OF(scenes); i++)
        if (!strcmp(argv[1], scenes[i].name)) {
            scenes[i].play();
            return watchdog_finish(0);
        }
    abort();
}
