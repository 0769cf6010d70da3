/* Times a back end from outside, through its table. */
#include "kernels/profile.h"

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/progress.h"

typedef struct {
    const char *what;
    double seconds, flops;
    int64_t launches;
} Entry;

static const Backend *timed;
static Entry entries[96];
static int entry_count;
static bool in_step;
static int64_t steps_begun;
static double total_seconds;

static Entry *entry_for(const char *what) {
    static Entry ignored;
    if (!in_step) return &ignored;
    for (int i = 0; i < entry_count; i++)
        if (strcmp(entries[i].what, what) == 0) return &entries[i];
    assert(entry_count < COUNT_OF(entries));
    entries[entry_count] = (Entry){.what = what};
    return &entries[entry_count++];
}

void profile_add(const char *what, double seconds) { entry_for(what)->seconds += seconds; }

void profile_begin_step(void) {
    in_step = true;
    if (++steps_begun != 2) return;
    entry_count = 0;
    total_seconds = 0;
}

void profile_end_step(double seconds) {
    in_step = false;
    total_seconds += seconds;
}

/* A failure stays with the back end, for the executor's next poll to report. */
static double time_when_drained(Stream *stream) {
    Error err;
    bool drained = false;
    while (!drained && timed->poll(stream, &drained, &err)) continue;
    return clock_seconds();
}

static Entry *count_launch(const char *what, double started, Stream *stream) {
    Entry *entry = entry_for(what);
    entry->seconds += time_when_drained(stream) - started;
    entry->launches++;
    return entry;
}

static int64_t read_from_device(const int32_t *place, Stream *stream) {
    static int32_t *value;
    if (!value) value = timed->allocate(SPACE_PINNED, sizeof *value);
    if (!value) return 0;
    timed->copy(value, place, sizeof *value, stream);
    time_when_drained(stream);
    return *value;
}

static void count_product(const char *what, const LinearArgs *a, double started, Stream *stream) {
    const Routes *routes = a->routes;
    Entry *entry = count_launch(routes ? what : what + strlen("grouped "), started, stream);
    int64_t rows = routes ? read_from_device(routes->offsets + routes->experts, stream) - routes->first : a->rows;
    entry->flops += 2.0 * (double)max64(0, min64(rows, a->rows)) * (double)(a->in * a->out);
}

static int64_t scores_in_sequences(const AttentionArgs *a, Stream *stream) {
    int64_t scores = 0, start = 0;
    for (int64_t s = 1; s <= a->sequences; s++) {
        int64_t length = read_from_device(a->starts + s, stream) - start;
        start += length;
        scores += a->causal ? length * (length + 1) / 2 : length * length;
    }
    return scores;
}

static int64_t scores_in_intervals(const AttentionArgs *a, Stream *stream) {
    int64_t scores = 0, bytes = a->rows * (int64_t)sizeof(Interval);
    Interval *intervals = timed->allocate(SPACE_PINNED, bytes);
    if (!intervals) return 0;
    timed->copy(intervals, a->intervals, bytes, stream);
    time_when_drained(stream);
    for (int64_t row = 0; row < a->rows; row++) scores += intervals[row].end - intervals[row].first;
    timed->release(SPACE_PINNED, intervals);
    return scores;
}

/* Forward is two products over the scores that are not masked, and backward is five. */
static void count_attention(const char *what, const AttentionArgs *a, double started, Stream *stream) {
    Entry *entry = count_launch(what, started, stream);
    double per_score = (strstr(what, "backward") ? 10.0 : 4.0) * (double)(a->heads * a->head_dim);
    entry->flops +=
        per_score * (double)(a->intervals ? scores_in_intervals(a, stream) : scores_in_sequences(a, stream));
}

#define TIME_KERNEL(name, Arguments)                                                                                         \
    static void timed_##name(const Arguments *a, Stream *stream) {                                                           \
        double started = time_when_drained(stream);                                                                          \
        timed->name(a, stream);                                                                                              \
        _Generic(a, const LinearArgs *: count_product("grouped " #name, (const void *)a, started, stream),                 \
                 const AttentionArgs *: count_attention(#name, (const void *)a, started, stream),                          \
                 default: (void)count_launch(#name, started, stream)); \
    }
KERNELS(TIME_KERNEL)

static void timed_copy(void *to, const void *from, int64_t bytes, Stream *stream) {
    double started = time_when_drained(stream);
    timed->copy(to, from, bytes, stream);
    count_launch("copy", started, stream);
}

static void timed_fill(void *to, int byte, int64_t bytes, Stream *stream) {
    double started = time_when_drained(stream);
    timed->fill(to, byte, bytes, stream);
    count_launch("fill", started, stream);
}

const Backend *profile_wrap(const Backend *backend) {
    static Backend wrapped;
    timed = backend;
    wrapped = *backend;
    wrapped.copy = timed_copy;
    wrapped.fill = timed_fill;
#define WRAP_KERNEL(name, Arguments) wrapped.name = timed_##name;
    KERNELS(WRAP_KERNEL)
    return &wrapped;
}

static int slowest_first(const void *a, const void *b) {
    double first = ((const Entry *)a)->seconds, second = ((const Entry *)b)->seconds;
    return (first < second) - (first > second);
}

static void print_entry(Entry e) {
    double steps = (double)max64(steps_begun - 1, 1);
    printf("%-28s %10.2f %6.1f%% %9.0f", e.what, 1e3 * e.seconds / steps, 100 * e.seconds / total_seconds,
           (double)e.launches / steps);
    if (e.flops > 0) printf(" %9.1f", 1e-9 * e.flops / e.seconds);
    printf("\n");
}

void profile_print(void) {
    Entry whole = {.what = "whole step", .seconds = total_seconds};
    Entry rest = {.what = "everything else", .seconds = total_seconds};
    qsort(entries, entry_count, sizeof *entries, slowest_first);
    printf("%-28s %10s %7s %9s %9s\n", "Profile of a step", "ms", "share", "launches", "GFLOP/s");
    for (const Entry *e = entries; e < entries + entry_count; e++) {
        print_entry(*e);
        whole.flops += e->flops;
        whole.launches += e->launches;
        rest.seconds -= e->seconds;
    }
    print_entry(rest);
    print_entry(whole);
}
