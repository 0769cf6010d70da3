/* A ring of packs that worker threads fill, a sample at a time. The index gives each sample's place in its pack
 * beforehand, so the result does not depend on the threads. */
#include <assert.h>
#include <math.h>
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
    Pack next_free; /* where the next sample to start goes */
} QueuedPack;

struct Loader {
    const Schedule *schedule;
    int consumer, consumers;
    int64_t first_step, total; /* the second: in packs */
    Epoch epoch;
    Lists share; /* of the step being queued */

    pthread_mutex_t lock; /* guards the counters here and in the ring */
    pthread_cond_t has_work, has_pack;
    QueuedPack *ring;
    int64_t ring_size, delivered, queued; /* pack k is at k % ring_size */
    bool stopping;
    pthread_t *workers;
    int n_workers;
};

static void skip_sample(const Loader *l, Pack *place, PackedSample sample) {
    place->tokens += sample.rows;
    place->labels += sample.rows;
    place->pixels += sample.tiles * tile_bytes(l->schedule->dataset->options);
    if (place->grids) place->grids += sample.tiles;
}

/* Loads the oldest sample not yet started, if there is one. The lock is held before and after, not during. */
static bool load_next_sample(Loader *l) {
    for (int64_t k = l->delivered; k < l->queued; k++) {
        QueuedPack *entry = &l->ring[k % l->ring_size];
        if (entry->started == entry->pack.n_samples) continue;
        int32_t i = entry->started++;
        Pack place = entry->next_free;
        skip_sample(l, &entry->next_free, entry->pack.samples[i]);
        pthread_mutex_unlock(&l->lock);
        const Dataset *dataset = l->schedule->dataset;
        int64_t id = entry->pack.samples[i].id;
        Error err;
        bool ok = load_sample(dataset, id, sample_draw(dataset, id, entry->epoch, !l->schedule->options.for_evaluation),
                              place, &err);
        entry->failures[i] = ok ? NULL : format_string("%s", err.text);
        pthread_mutex_lock(&l->lock);
        entry->finished++;
        if (entry->finished == entry->pack.n_samples) pthread_cond_signal(&l->has_pack);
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
    int64_t per_step = s->options.packs / l->consumers, k = l->queued % per_step;
    if (k == 0) {
        lists_free(&l->share);
        l->share = schedule_step(s, &l->epoch, l->first_step + l->queued / per_step, l->consumer, l->consumers);
    }
    QueuedPack *entry = &l->ring[l->queued % l->ring_size];
    Pack *pack = &entry->pack;
    pack->n_samples = 0;
    for (int64_t i = l->share.starts[k]; i < l->share.starts[k + 1]; i++) {
        PackedSample sample = packed_sample(s->dataset, l->share.items[i]);
        if (s->references) memcpy(sample.reference, s->references + PAIR * sample.id, sizeof sample.reference);
        if (!isnan(sample.reference[CHOSEN])) pack->samples[pack->n_samples++] = sample;
    }
    entry->epoch = s->references ? 0 : l->epoch.number;
    entry->started = 0;
    entry->finished = 0;
    entry->next_free = *pack;
    pthread_mutex_lock(&l->lock);
    l->queued++;
    pthread_cond_broadcast(&l->has_work);
    pthread_mutex_unlock(&l->lock);
}

static void fill_ring(Loader *l) {
    while (l->queued < min64(l->total, l->delivered + l->ring_size)) queue_pack(l);
}

Loader *loader_start(const Schedule *s, int consumer, int consumers, int64_t first_step, int64_t end_step) {
    Loader *l = NEW(Loader, 1);
    int64_t per_step = s->options.packs / consumers, workers = s->dataset->options->dataloader_num_workers;
    *l = (Loader){.schedule = s,
                  .consumer = consumer,
                  .consumers = consumers,
                  .first_step = first_step,
                  .total = min64(end_step - first_step, INT64_MAX / per_step) * per_step,
                  .lock = PTHREAD_MUTEX_INITIALIZER,
                  .has_work = PTHREAD_COND_INITIALIZER,
                  .has_pack = PTHREAD_COND_INITIALIZER,
                  .ring_size = min64(per_step, MOST_PACKS_AHEAD) + 1};
    l->ring = NEW(QueuedPack, l->ring_size);
    for (int i = 0; i < l->ring_size; i++)
        l->ring[i] = (QueuedPack){.pack = pack_create(s->dataset->options, s->size.capacity),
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
    for (QueuedPack *entry = l->ring; entry < l->ring + l->ring_size; entry++) {
        for (int32_t i = 0; i < entry->pack.n_samples; i++) free(entry->failures[i]);
        free(entry->failures);
        pack_free(&entry->pack);
    }
    lists_free(&l->share);
    lists_free(&l->epoch.packs);
    free(l->ring);
    free(l->workers);
    free(l);
}

/* Takes the failed samples out, closes the gaps, and counts what is left. */
static void close_pack(const Loader *l, QueuedPack *entry, Text *skipped) {
    const Dataset *d = l->schedule->dataset;
    Pack *pack = &entry->pack, from = *pack, to = *pack;
    pack->n_samples = 0;
    pack->rows = 0;
    pack->tiles = 0;
    for (int32_t i = 0; i < from.n_samples; i++) {
        PackedSample sample = from.samples[i];
        if (entry->failures[i]) {
            append_skipped_line(sample_place(d, sample.id), entry->failures[i], skipped);
            free(entry->failures[i]);
            entry->failures[i] = NULL;
        } else {
            memmove(to.tokens, from.tokens, sample.rows * sizeof *to.tokens);
            memmove(to.labels, from.labels, sample.rows * sizeof *to.labels);
            if (to.pixels != from.pixels) memmove(to.pixels, from.pixels, sample.tiles * tile_bytes(d->options));
            if (to.grids) memmove(to.grids, from.grids, sample.tiles * sizeof *to.grids);
            pack->samples[pack->n_samples++] = sample;
            pack->rows += sample.rows;
            pack->tiles += sample.tiles;
            skip_sample(l, &to, sample);
        }
        skip_sample(l, &from, sample);
    }
}

const Pack *loader_next(Loader *l, Text *skipped) {
    assert(l->delivered < l->total);
    fill_ring(l);
    QueuedPack *entry = &l->ring[l->delivered % l->ring_size];
    pthread_mutex_lock(&l->lock);
    while (entry->finished < entry->pack.n_samples) /* rather than wait, this thread helps with its own pack */
        if (entry->started == entry->pack.n_samples || !load_next_sample(l)) pthread_cond_wait(&l->has_pack, &l->lock);
    l->delivered++;
    pthread_mutex_unlock(&l->lock);
    close_pack(l, entry, skipped);
    return &entry->pack;
}
