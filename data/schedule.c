/* Which samples share a pack, which packs a step, and which consumer gets each. */
#include "data/schedule.h"

#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/number.h"
#include "base/progress.h"
#include "base/random.h"
#include "data/balance.h"

enum { DRAW_PACKING, DRAW_PACK_ORDER, DRAW_MEMBERS }; /* within an epoch's key */

static uint64_t epoch_key(const Schedule *s, int64_t epoch, int draw) {
    return random_key(random_key(random_key(s->dataset->options->seed, DRAW_ORDER), epoch), draw);
}

static void shuffle(int32_t *items, int64_t count, uint64_t key) {
    for (int64_t i = count - 1; i > 0; i--) {
        int64_t other = random_below(key, i, i + 1);
        int32_t item = items[i];
        items[i] = items[other];
        items[other] = item;
    }
    progress_tick();
}

enum { UNUSED, TRAINED, HELD_OUT };

/* (records) what each is used for. Records are held out, not samples, so that no repeat of one is trained on. */
static uint8_t *split_records(const Dataset *d) {
    uint8_t *use = NEW(uint8_t, d->index.records.count);
    int64_t left = 0;
    for (int64_t id = 0; id < d->n_samples; id++) {
        if (use[d->samples[id]] == UNUSED) left++;
        use[d->samples[id]] = TRAINED;
    }
    double ratio = d->options->split_dataset_ratio;
    int64_t wanted = ratio > 0 ? min64(max64(1, llround(ratio * left)), left - 1) : 0;
    uint64_t key = random_key(random_key(d->options->seed, DRAW_SPLIT), 0);
    for (int64_t record = 0; wanted > 0; record++) {
        if (use[record] == UNUSED) continue;
        if (random_below(key, record, left) < wanted) {
            use[record] = HELD_OUT;
            wanted--;
        }
        left--;
    }
    return use;
}

static void select_samples(Schedule *s) {
    const Dataset *d = s->dataset;
    uint8_t *use = split_records(d);
    s->samples = NEW(int32_t, d->n_samples);
    for (int64_t id = 0; id < d->n_samples; id++) {
        if (use[d->samples[id]] != (s->options.held_out ? HELD_OUT : TRAINED)) continue;
        if (s->options.held_out) use[d->samples[id]] = UNUSED; /* it counts once, however often it is repeated */
        s->samples[s->size.samples++] = id;
        PackedSample sample = packed_sample(d, id);
        s->size.tokens += sample.rows;
        for (int i = 0; i < sequences_in(sample); i++)
            s->size.capacity.longest = max64(s->size.capacity.longest, sequence_rows(sample, i));
        s->size.capacity.largest_view = max64(s->size.capacity.largest_view, sample_views(d, id).largest);
    }
    free(use);
}

/* Its size for the packer, whose time grows with the number of distinct counts of tiles. */
static SizeClass class_of(const Schedule *s, int32_t id) {
    Measure m = sample_measure(s->dataset, id);
    return (SizeClass){.rows = m.rows, .tiles = in_tile_units(&s->dataset->options->image, m.tiles)};
}

typedef enum { BY_ROWS, BY_TILES } SortKey;

/* A stable counting sort. */
static void sort_samples(Schedule *s, SortKey by) {
    int64_t count = s->size.samples;
    int32_t *keys = NEW(int32_t, count), *sorted = NEW(int32_t, count), highest = 0;
    for (int64_t i = 0; i < count; i++) {
        SizeClass size = class_of(s, s->samples[i]);
        keys[i] = by == BY_TILES ? size.tiles : size.rows;
        highest = max64(highest, keys[i]);
    }
    int32_t *starts = NEW(int32_t, highest + 2);
    for (int64_t i = 0; i < count; i++) starts[keys[i] + 1]++;
    for (int32_t key = 0; key < highest; key++) starts[key + 1] += starts[key];
    for (int64_t i = 0; i < count; i++) sorted[starts[keys[i]]++] = s->samples[i];
    free(s->samples);
    s->samples = sorted;
    free(keys);
    free(starts);
    progress_tick();
}

static void plan_packed(Schedule *s) {
    const DataOptions *o = s->dataset->options;
    sort_samples(s, BY_ROWS);
    sort_samples(s, BY_TILES);
    for (int64_t i = 0; i < s->size.samples; i++) {
        SizeClass c = class_of(s, s->samples[i]);
        if (i == 0 || s->classes[s->n_classes - 1].rows != c.rows || s->classes[s->n_classes - 1].tiles != c.tiles)
            APPEND(s->classes, s->n_classes, c);
        s->classes[s->n_classes - 1].count++;
    }
    Capacity limit = {.rows = o->max_packed_tokens,
                      .tiles = o->num_images_expected > 0 ? o->num_images_expected : INT32_MAX,
                      .samples = INT32_MAX};
    s->packs = pack_classes(s->classes, s->n_classes, limit, true, epoch_key(s, 0, DRAW_PACKING));
    Capacity *most = &s->most;
    for (int64_t pack = 0; pack < s->packs.count; pack++) {
        int64_t rows = 0, tiles = 0;
        for (int64_t i = s->packs.starts[pack]; i < s->packs.starts[pack + 1]; i++) {
            rows += s->classes[s->packs.items[i]].rows;
            tiles += s->classes[s->packs.items[i]].tiles;
        }
        most->rows = max64(most->rows, rows);
        most->tiles = max64(most->tiles, tiles);
        most->samples = max64(most->samples, list_size(&s->packs, pack));
    }
    s->size.packs = s->packs.count;
    s->size.steps = ceil_div(s->packs.count, s->options.packs);
}

/* A step's samples go to its packs in rounds, longest first. So a pack's sample of round r is at most as long
 * as the dataset's (r * packs)-th longest. */
static void plan_unpacked(Schedule *s) {
    int64_t count = s->size.samples, packs = s->options.packs, per_step = packs * s->options.samples_per_pack;
    Capacity *most = &s->most;
    most->samples = min64(s->options.samples_per_pack, ceil_div(count, packs));
    sort_samples(s, BY_TILES);
    for (int64_t r = 0; r < most->samples; r++) most->tiles += class_of(s, s->samples[count - 1 - r]).tiles;
    sort_samples(s, BY_ROWS);
    for (int64_t r = 0; r < most->samples; r++)
        most->rows += sample_measure(s->dataset, s->samples[count - 1 - r * packs]).rows;
    s->size.steps = ceil_div(count, per_step);
    s->size.packs = count / per_step * packs + min64(count % per_step, packs);
}

Schedule *schedule_create(const Dataset *dataset, const ScheduleOptions *options) {
    Schedule *s = NEW(Schedule, 1);
    *s = (Schedule){.dataset = dataset, .options = *options};
    select_samples(s);
    if (dataset->options->use_packed_ds)
        plan_packed(s);
    else
        plan_unpacked(s);
    const ImageFormat *image = &dataset->options->image;
    Capacity *capacity = &s->size.capacity;
    capacity->rows = s->most.rows;
    capacity->samples = s->most.samples;
    if (s->most.tiles > 0) capacity->tiles = min64(s->most.tiles * tile_unit(image), s->most.rows / image->tile_tokens);
    return s;
}

void schedule_destroy(Schedule *s) {
    if (!s) return;
    lists_free(&s->packs);
    lists_free(&s->listed.packs);
    free(s->samples);
    free(s->classes);
    free(s);
}

ScheduleSize schedule_size(const Schedule *s) { return s->size; }

void schedule_use_references(Schedule *s, const float *references) { s->references = references; }

static int32_t *copy_of_samples(const Schedule *s) {
    return memcpy(NEW(int32_t, s->size.samples), s->samples, s->size.samples * sizeof *s->samples);
}

static Lists shuffle_into_steps(const Schedule *s, int64_t epoch) {
    Lists steps = {.items = copy_of_samples(s), .starts = NEW(int64_t, s->size.steps + 1), .count = s->size.steps};
    shuffle(steps.items, s->size.samples, epoch_key(s, epoch, DRAW_MEMBERS));
    for (int64_t step = 0; step <= steps.count; step++)
        steps.starts[step] = min64(step * s->options.packs * s->options.samples_per_pack, s->size.samples);
    return steps;
}

/* Samples of one size change places in each epoch. In a small dataset few have such a twin, so it is also packed
 * anew, if a few tries give as many packs within the same capacity. Otherwise the result has none. */
static Lists pack_anew(const Schedule *s, int64_t epoch) {
    enum { SMALL_DATASET = 50000, TRIES = 4 };
    if (epoch == 0 || s->size.samples > SMALL_DATASET) return (Lists){0};
    for (int try = 0; try < TRIES; try++) {
        Lists packs =
            pack_classes(s->classes, s->n_classes, s->most, false, random_key(epoch_key(s, epoch, DRAW_PACKING), try));
        if (packs.count == s->packs.count) return packs;
        lists_free(&packs);
    }
    return (Lists){0};
}

static Lists shuffle_into_packs(const Schedule *s, int64_t epoch) {
    Lists fresh = pack_anew(s, epoch), layout = fresh.count ? fresh : s->packs;
    int32_t *samples = copy_of_samples(s);
    int32_t **next = NEW(int32_t *, s->n_classes); /* the next sample of each class */
    for (int64_t c = 0, first = 0; c < s->n_classes; c++) {
        next[c] = samples + first;
        shuffle(next[c], s->classes[c].count, random_key(epoch_key(s, epoch, DRAW_MEMBERS), c));
        first += s->classes[c].count;
    }
    int32_t *order = NEW(int32_t, layout.count);
    for (int32_t i = 0; i < layout.count; i++) order[i] = i;
    shuffle(order, layout.count, epoch_key(s, epoch, DRAW_PACK_ORDER));
    Lists packs = {
        .items = NEW(int32_t, s->size.samples), .starts = NEW(int64_t, layout.count + 1), .count = layout.count};
    for (int64_t pack = 0, at = 0; pack < packs.count; pack++) {
        for (int64_t i = layout.starts[order[pack]]; i < layout.starts[order[pack] + 1]; i++)
            packs.items[at++] = *next[layout.items[i]]++;
        packs.starts[pack + 1] = at;
    }
    free(samples);
    free(next);
    free(order);
    lists_free(&fresh);
    return packs;
}

static double sample_cost(const Schedule *s, int32_t id) {
    PackedSample m = packed_sample(s->dataset, id);
    double pairs = 0;
    for (int i = 0; i < sequences_in(m); i++) pairs += (double)sequence_rows(m, i) * (sequence_rows(m, i) + 1) / 2;
    double tower = m.tiles * s->options.tile_cost + sample_views(s->dataset, id).pairs * s->options.tile_pair_cost;
    return m.rows * s->options.row_cost + pairs * s->options.pair_cost + tower;
}

/* The packs of a step when not packing. */
static Lists balance_into_packs(const Schedule *s, const int32_t *samples, int64_t count) {
    int64_t bins = s->options.packs, rounds = ceil_div(count, bins);
    Item *items = NEW(Item, rounds * bins); /* the spare ones have no size */
    for (int64_t i = 0; i < count; i++)
        items[i] = (Item){
            .id = samples[i], .size = sample_measure(s->dataset, samples[i]).rows, .cost = sample_cost(s, samples[i])};
    balance_greedily(items, rounds, bins);
    Lists packs = {.items = NEW(int32_t, count), .starts = NEW(int64_t, bins + 1), .count = bins};
    for (int64_t bin = 0, at = 0; bin < bins; bin++) {
        for (int64_t i = bin; i < rounds * bins; i += bins)
            if (items[i].size > 0) packs.items[at++] = items[i].id;
        packs.starts[bin + 1] = at;
    }
    free(items);
    return packs;
}

/* `packs` are those of one step. They may be fewer than it takes, and the rest are then empty. */
static Lists consumer_share(const Schedule *s, Lists packs, int consumer, int consumers, double *imbalance) {
    int64_t rounds = s->options.packs / consumers;
    Item *items = NEW(Item, s->options.packs), *mine = NEW(Item, rounds);
    for (int64_t pack = 0; pack < s->options.packs; pack++) items[pack].id = pack;
    for (int64_t pack = 0; pack < packs.count; pack++) {
        for (int64_t i = packs.starts[pack]; i < packs.starts[pack + 1]; i++)
            items[pack].cost += sample_cost(s, packs.items[i]);
        items[pack].size = items[pack].cost;
    }
    balance_greedily(items, rounds, consumers);
    *imbalance = balance_by_swaps(items, rounds, consumers);
    for (int64_t r = 0; r < rounds; r++) mine[r] = items[r * consumers + consumer];
    sort_largest_first(mine, rounds); /* on every consumer, since they wait for each other in each pass */
    Lists share = {
        .items = NEW(int32_t, rounds * s->size.capacity.samples), .starts = NEW(int64_t, rounds + 1), .count = rounds};
    for (int64_t r = 0, at = 0; r < rounds; r++) {
        int64_t pack = mine[r].id, size = pack < packs.count ? list_size(&packs, pack) : 0;
        for (int64_t i = 0; i < size; i++) share.items[at++] = packs.items[packs.starts[pack] + i];
        share.starts[r + 1] = at;
    }
    free(items);
    free(mine);
    return share;
}

/* The lists are its packs, or a single one when not packing. They point into the epoch. */
static Lists whole_step(const Schedule *s, Epoch *epoch, int64_t step) {
    bool packing = s->dataset->options->use_packed_ds;
    int64_t number = step / s->size.steps, within = step % s->size.steps;
    if (!epoch->packs.items || epoch->number != number) {
        lists_free(&epoch->packs);
        epoch->number = number;
        epoch->packs = packing ? shuffle_into_packs(s, number) : shuffle_into_steps(s, number);
    }
    Lists all = epoch->packs;
    int64_t per_step = packing ? s->options.packs : 1, first = within * per_step;
    return (Lists){.items = all.items, .starts = all.starts + first, .count = min64(per_step, all.count - first)};
}

const int32_t *schedule_step_samples(Schedule *s, int64_t step, int64_t *count) {
    Lists whole = whole_step(s, &s->listed, step);
    *count = whole.starts[whole.count] - whole.starts[0];
    return whole.items + whole.starts[0];
}

Lists schedule_step(const Schedule *s, Epoch *epoch, int64_t step, int consumer, int consumers) {
    if (s->size.steps == 0) return consumer_share(s, (Lists){0}, consumer, consumers, &epoch->imbalance);
    Lists whole = whole_step(s, epoch, step);
    if (s->dataset->options->use_packed_ds) return consumer_share(s, whole, consumer, consumers, &epoch->imbalance);
    Lists packs = balance_into_packs(s, whole.items + whole.starts[0], list_size(&whole, 0));
    Lists share = consumer_share(s, packs, consumer, consumers, &epoch->imbalance);
    lists_free(&packs);
    return share;
}

double schedule_imbalance(const Schedule *s, int consumers) {
    enum { MOST_STEPS = 100 };
    int64_t steps = min64(MOST_STEPS, max64(1, s->size.steps - 1)); /* an epoch's last step is short of packs */
    Epoch epoch = {0};
    double sum = 0;
    for (int64_t step = 0; step < steps; step++) {
        Lists share = schedule_step(s, &epoch, step, 0, consumers);
        sum += epoch.imbalance;
        lists_free(&share);
    }
    lists_free(&epoch.packs);
    return sum / steps;
}
