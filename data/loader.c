/* A ring of packs that worker threads fill, a sample at a time. The index gives each sample's place in its pack
 * beforehand, so the result does not depend on the threads. */
#include <assert.h>
#include <omp.h>
#include <pthread.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/number.h"
#include "data/schedule.h"

enum { MOST_PACKS_AHEAD = 8, MOST_DEFAULT_WORKERS = 8 };

typedef struct {
    Pack pack;
    int64_t epoch;
    char **failures; /* (samples) why each could not be loaded, or NULL */
    int32_t started, finished;
    Pack next_place; /* of the next sample to start */
} Slot;

struct Loader {
    const Schedule *schedule;
    int consumer, consumers;
    int64_t first_step, total; /* the second: in packs */
    Epoch epoch;
    Lists share; /* of the step being queued */

    pthread_mutex_t lock; /* guards the counters here and in the slots */
    pthread_cond_t has_work, has_pack;
    Slot *slots;
    int64_t n_slots, delivered, queued; /* pack k has slot k % n_slots */
    bool stopping;
    pthread_t *workers;
    int n_workers;
};

static void skip_sample(const Loader *l, Pack *place, PackedSample sample) {
    place->tokens += sample.rows, place->labels += sample.rows;
    place->pixels += sample.tiles * tile_bytes(l->schedule->dataset->options);
}

/* Loads the oldest sample not yet started, if there is one. The lock is held before and after, not during. */
static bool load_next_sample(Loader *l) {
    for (int64_t k = l->delivered; k < l->queued; k++) {
        Slot *slot = &l->slots[k % l->n_slots];
        if (slot->started == slot->pack.n_samples) continue;
        int32_t i = slot->started++;
        Pack place = slot->next_place;
        skip_sample(l, &slot->next_place, slot->pack.samples[i]);
        pthread_mutex_unlock(&l->lock);
        Error err;
        bool ok = load_sample(l->schedule->dataset, slot->pack.samples[i].id, slot->epoch, place, &err);
        slot->failures[i] = ok ? NULL : format_string("%s", err.text);
        pthread_mutex_lock(&l->lock);
        if (++slot->finished == slot->pack.n_samples) pthread_cond_signal(&l->has_pack);
        return true;
    }
    return false;
}

static void *work(void *loader) {
    Loader *l = loader;
    pthread_mutex_lock(&l->lock);
    while (!l->stopping)
        if (!load_next_sample(l)) pthread_cond_wait(&l->has_work, &l->lock);
    pthread_mutex_unlock(&l->lock);
    return NULL;
}

static void queue_pack(Loader *l) {
    const Schedule *s = l->schedule;
    int64_t a_step = s->options.packs / l->consumers, step = l->first_step + l->queued / a_step, k = l->queued % a_step;
    if (k == 0) lists_free(&l->share), l->share = schedule_step(s, &l->epoch, step, l->consumer, l->consumers);
    Slot *slot = &l->slots[l->queued % l->n_slots];
    Pack *pack = &slot->pack;
    pack->n_samples = slot->started = slot->finished = 0;
    for (int64_t i = l->share.starts[k]; i < l->share.starts[k + 1]; i++) {
        Measure m = sample_measure(s->dataset, l->share.items[i]);
        pack->samples[pack->n_samples++] = (PackedSample){l->share.items[i], m.rows, m.tiles};
    }
    slot->epoch = l->epoch.number, slot->next_place = *pack;
    pthread_mutex_lock(&l->lock);
    l->queued++;
    pthread_cond_broadcast(&l->has_work);
    pthread_mutex_unlock(&l->lock);
}

static void fill_ring(Loader *l) {
    while (l->queued < min64(l->total, l->delivered + l->n_slots)) queue_pack(l);
}

Loader *loader_start(const Schedule *s, int consumer, int consumers, int64_t first_step, int64_t end_step) {
    Loader *l = NEW(Loader, 1);
    int64_t a_step = s->options.packs / consumers, workers = s->dataset->options->dataloader_num_workers;
    *l = (Loader){s,
                  consumer,
                  consumers,
                  first_step,
                  min64(end_step - first_step, INT64_MAX / a_step) * a_step,
                  .lock = PTHREAD_MUTEX_INITIALIZER,
                  .has_work = PTHREAD_COND_INITIALIZER,
                  .has_pack = PTHREAD_COND_INITIALIZER,
                  .n_slots = min64(a_step, MOST_PACKS_AHEAD) + 1};
    l->slots = NEW(Slot, l->n_slots);
    for (int i = 0; i < l->n_slots; i++)
        l->slots[i] = (Slot){pack_create(s->dataset->options, s->size.capacity),
                             .failures = NEW(char *, s->size.capacity.samples)};
    if (workers <= 0) workers = min64(ceil_div(omp_get_num_procs(), 2), MOST_DEFAULT_WORKERS);
    l->workers = NEW(pthread_t, workers);
    while (l->n_workers < workers && pthread_create(&l->workers[l->n_workers], NULL, work, l) == 0) l->n_workers++;
    fill_ring(l);
    return l;
}

void loader_stop(Loader *l) {
    if (!l) return;
    pthread_mutex_lock(&l->lock);
    l->stopping = true;
    pthread_cond_broadcast(&l->has_work);
    pthread_mutex_unlock(&l->lock);
    for (int i = 0; i < l->n_workers; i++) pthread_join(l->workers[i], NULL);
    for (Slot *slot = l->slots; slot < l->slots + l->n_slots; slot++) {
        for (int32_t i = 0; i < slot->pack.n_samples; i++) free(slot->failures[i]);
        free(slot->failures);
        pack_free(&slot->pack);
    }
    lists_free(&l->share), lists_free(&l->epoch.packs);
    free(l->slots), free(l->workers), free(l);
}

/* Takes the failed samples out, closes the gaps, and counts what is left. */
static void close_pack(const Loader *l, Slot *slot, Text *skipped) {
    const Dataset *d = l->schedule->dataset;
    Pack *pack = &slot->pack, from = *pack, to = *pack;
    pack->n_samples = pack->rows = pack->tiles = 0;
    for (int32_t i = 0; i < from.n_samples; i++) {
        PackedSample sample = from.samples[i];
        if (slot->failures[i]) {
            append_skipped_line(d, d->samples[sample.id], slot->failures[i], skipped);
            free(slot->failures[i]);
            slot->failures[i] = NULL;
        } else {
            memmove(to.tokens, from.tokens, sample.rows * sizeof *to.tokens);
            memmove(to.labels, from.labels, sample.rows * sizeof *to.labels);
            if (to.pixels != from.pixels) memmove(to.pixels, from.pixels, sample.tiles * tile_bytes(d->options));
            pack->samples[pack->n_samples++] = sample;
            pack->rows += sample.rows, pack->tiles += sample.tiles;
            skip_sample(l, &to, sample);
        }
        skip_sample(l, &from, sample);
    }
}

const Pack *loader_next(Loader *l, Text *skipped) {
    assert(l->delivered < l->total);
    fill_ring(l);
    Slot *slot = &l->slots[l->delivered % l->n_slots];
    pthread_mutex_lock(&l->lock);
    while (slot->finished < slot->pack.n_samples) /* rather than wait, this thread helps with its own pack */
        if (slot->started == slot->pack.n_samples || !load_next_sample(l)) pthread_cond_wait(&l->has_pack, &l->lock);
    l->delivered++;
    pthread_mutex_unlock(&l->lock);
    close_pack(l, slot, skipped);
    return &slot->pack;
}
