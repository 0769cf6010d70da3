/* A dataset is an index and a list of samples: its usable records, repeated as their sources ask. */
#pragma once
#include "data/index.h"

struct Dataset {
    const DataOptions *options;
    Index index;
    int32_t *samples; /* (n_samples) the record of each */
    int64_t n_samples;
    uint64_t hash, pictures_hash;
};

static inline Measure sample_measure(const Dataset *dataset, int64_t id) {
    return dataset->index.entries[dataset->samples[id]].measure;
}
static inline Views sample_views(const Dataset *dataset, int64_t id) {
    return dataset->index.entries[dataset->samples[id]].views;
}
static inline ChosenPart sample_chosen(const Dataset *dataset, int64_t id) {
    return dataset->index.entries[dataset->samples[id]].chosen;
}
static inline PackedSample packed_sample(const Dataset *dataset, int64_t id) {
    Measure m = sample_measure(dataset, id);
    return (PackedSample){.id = id, .rows = m.rows, .tiles = m.tiles, .chosen_rows = sample_chosen(dataset, id).rows};
}
static inline Place sample_place(const Dataset *dataset, int64_t id) {
    return record_place(&dataset->index, dataset->samples[id]);
}

Draw sample_draw(const Dataset *dataset, int64_t id, int64_t epoch, bool for_training);
/* Writes a sample at the start of `into`, whose arrays have room for it. */
bool load_sample(const Dataset *dataset, int64_t id, Draw draw, Pack into, Error *err);
