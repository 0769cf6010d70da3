/* A pack opens with the longest sample left, takes random ones until one does not fit, and is topped up with the best
 * fits. If it still has room it is tried again, and the best try is kept.
 *
 * Tiles make lengths cluster, and then the first packs can use up the sizes that the last ones need. So when a packing
 * is loose, sizes that ended in loose packs are given a higher price and all is packed again: sequential value
 * correction. For a large dataset the prices are learnt on a small likeness of it. */
#include "data/packer.h"

#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/number.h"
#include "base/progress.h"
#include "base/random.h"

enum { DRAWS_A_PACK = 128 }; /* no new try starts after so many samples were taken */
enum { PRICES = 64, CORRECTIONS = 20, LIKENESS = 2000, HUGE_STOCK = 50000 };
static const double FULL_PACK = 0.998, FULL_EPOCH = 0.99;

/* The samples not yet packed. */
typedef struct {
    const SizeClass *classes;
    int32_t n_classes, *bands, n_bands; /* a band is the classes of one tile count; bands[b] is its end */
    int64_t *sums;                      /* (n_classes + 1) a Fenwick tree of the counts */
    Capacity left, limit;
    double row_share, tile_share; /* of a pack; whichever is scarcer counts */
    double *prices;               /* (PRICES + 1) by length; NULL when all are 1 */
    uint64_t key, draws;
} Stock;

typedef struct {
    int32_t *classes;
    Capacity used;
    double worth;
} Try;

static void restock(Stock *s, int32_t class, int64_t count) {
    for (int32_t i = class + 1; i <= s->n_classes; i += i & -i) s->sums[i] += count;
    s->left.samples += count;
    s->left.rows += count * s->classes[class].rows;
    s->left.tiles += count * s->classes[class].tiles;
}

static int64_t count_before(const Stock *s, int32_t class) {
    int64_t count = 0;
    for (int32_t i = class; i > 0; i -= i & -i) count += s->sums[i];
    return count;
}

/* The class of the k-th sample left, from 0. */
static int32_t class_at(const Stock *s, int64_t k) {
    int32_t class = 0;
    for (int32_t step = 1 << (31 - __builtin_clz(s->n_classes)); step > 0; step /= 2)
        if (class + step <= s->n_classes && s->sums[class + step] <= k) k -= s->sums[class += step];
    return class;
}

static bool fits(const Stock *s, const Try *try, int32_t class) {
    return try->used.rows + s->classes[class].rows <= s->limit.rows &&
           try->used.tiles + s->classes[class].tiles <= s->limit.tiles && try->used.samples < s->limit.samples;
}

static int price_of(const Stock *s, int32_t class) { return (int64_t)s->classes[class].rows * PRICES / s->limit.rows; }

static double worth(const Stock *s, int32_t class) {
    double share = s->classes[class].rows * s->row_share + s->classes[class].tiles * s->tile_share;
    return s->prices ? share * s->prices[price_of(s, class)] : share;
}

/* Of each band's longest sample that fits, the worthiest; or -1. */
static int32_t best_fit(const Stock *s, const Try *try) {
    int32_t best = -1;
    for (int32_t band = 0, first = 0; band < s->n_bands; first = s->bands[band++]) {
        if (!fits(s, try, first)) continue;
        int32_t low = first + 1;
        for (int32_t high = s->bands[band]; low < high;) {
            int32_t middle = (low + high) / 2;
            if (fits(s, try, middle))
                low = middle + 1;
            else
                high = middle;
        }
        int64_t before = count_before(s, low);
        int32_t class = before > 0 ? class_at(s, before - 1) : -1;
        if (class >= first && (best < 0 || worth(s, class) > worth(s, best))) best = class;
    }
    return best;
}

static void take(Stock *s, Try *try, int32_t class) {
    restock(s, class, -1);
    APPEND(try->classes, try->used.samples, class);
    try->used.rows += s->classes[class].rows, try->used.tiles += s->classes[class].tiles;
    try->worth += worth(s, class);
}

/* Leaves the stock as it was. */
static Try try_pack(Stock *s, bool at_random) {
    Try try = {0};
    take(s, &try, best_fit(s, &try));
    while (at_random && s->left.samples > 0) {
        int32_t class = class_at(s, random_below(s->key, s->draws++, s->left.samples));
        if (!fits(s, &try, class)) break;
        take(s, &try, class);
    }
    for (int32_t class; (class = best_fit(s, &try)) >= 0;) take(s, &try, class);
    for (int64_t i = 0; i < try.used.samples; i++) restock(s, try.classes[i], 1);
    return try;
}

static Try next_pack(Stock *s) {
    const double minor = 1e-3; /* the other resource breaks ties */
    bool tiles_are_scarcer = (double)s->left.tiles * s->limit.rows > (double)s->left.rows * s->limit.tiles;
    s->row_share = (tiles_are_scarcer ? minor : 1) / s->limit.rows;
    s->tile_share = (tiles_are_scarcer ? 1 : minor) / max64(1, s->limit.tiles);
    Try best = try_pack(s, !s->prices);
    for (int64_t taken = best.used.samples; taken < DRAWS_A_PACK && (s->prices || best.worth < FULL_PACK);) {
        Try try = try_pack(s, true);
        taken += try.used.samples + 1;
        bool better = try.worth > best.worth;
        free(better ? best.classes : try.classes);
        if (better) best = try;
    }
    return best;
}

/* Adds the pack, if the stock still has all of it. */
static bool add_pack(Stock *s, const Try *pack, Lists *packs) {
    int64_t at = packs->starts[packs->count];
    for (int64_t taken = 0; taken < pack->used.samples; taken++) {
        int32_t class = pack->classes[taken];
        if (count_before(s, class + 1) <= count_before(s, class)) {
            while (taken > 0) restock(s, pack->classes[--taken], 1);
            return false;
        }
        restock(s, class, -1);
        packs->items[at + taken] = class;
    }
    packs->starts[++packs->count] = at + pack->used.samples;
    return true;
}

/* Fills the stock with one in every `thinning` samples, and packs it all. A huge stock uses a find several times. */
static Lists pack_all(Stock *s, int64_t thinning) {
    for (int64_t c = 0, seen = 0; c < s->n_classes; seen += s->classes[c++].count)
        restock(s, c, (seen + s->classes[c].count) / thinning - seen / thinning);
    Lists packs = {NEW(int32_t, s->left.samples), NEW(int64_t, s->left.samples + 1), 0};
    for (int64_t copies = ceil_div(s->left.samples, HUGE_STOCK); s->left.samples > 0; progress_tick()) {
        Try pack = next_pack(s);
        for (int64_t made = 0; made < copies && add_pack(s, &pack, &packs);) made++;
        free(pack.classes);
    }
    return packs;
}

/* How many full packs those from `first` to before `end` amount to, by the scarcer resource. */
static double volume(const Stock *s, const Lists *packs, int64_t first, int64_t end) {
    double rows = 0, tiles = 0;
    for (int64_t i = packs->starts[first]; i < packs->starts[end]; i++)
        rows += s->classes[packs->items[i]].rows, tiles += s->classes[packs->items[i]].tiles;
    return fmax(rows / s->limit.rows, tiles / max64(1, s->limit.tiles));
}

static bool is_tight(const Stock *s, const Lists *packs) {
    return ceil(volume(s, packs, 0, packs->count)) >= FULL_EPOCH * packs->count;
}

static void correct_prices(Stock *s, const Lists *packs) {
    double fills[PRICES + 1] = {0}, counts[PRICES + 1] = {0};
    for (int64_t pack = 0; pack < packs->count; pack++) {
        double fill = volume(s, packs, pack, pack + 1);
        for (int64_t i = packs->starts[pack]; i < packs->starts[pack + 1]; i++)
            fills[price_of(s, packs->items[i])] += fill, counts[price_of(s, packs->items[i])]++;
    }
    for (int i = 0; i <= PRICES; i++) s->prices[i] *= counts[i] ? 1.5 - 0.5 * fills[i] / counts[i] : 1;
}

static void keep_fewer(Lists *best, Lists other) {
    lists_free(other.count < best->count ? best : &other);
    if (other.items) *best = other;
}

static void tighten(Stock *s, Lists *best) {
    int64_t thinning = ceil_div(best->starts[best->count], LIKENESS), fewest = INT64_MAX;
    double prices[PRICES + 1], best_prices[PRICES + 1];
    for (int i = 0; i <= PRICES; i++) prices[i] = 1;
    s->prices = prices;
    for (int round = 0; round < CORRECTIONS; round++) {
        Lists packs = pack_all(s, thinning);
        if (packs.count <= fewest) fewest = packs.count, memcpy(best_prices, prices, sizeof prices);
        if (is_tight(s, &packs)) round = CORRECTIONS;
        correct_prices(s, &packs);
        if (thinning == 1)
            keep_fewer(best, packs);
        else
            lists_free(&packs);
    }
    s->prices = best_prices;
    if (thinning > 1 && fewest * thinning < best->count) keep_fewer(best, pack_all(s, 1));
    s->prices = NULL;
}

Lists pack_classes(const SizeClass *classes, int32_t n_classes, Capacity limit, bool thorough, uint64_t key) {
    Stock s = {classes, n_classes, .sums = NEW(int64_t, n_classes + 1), .limit = limit, .key = key};
    for (int32_t end = 1; end <= n_classes; end++)
        if (end == n_classes || classes[end].tiles != classes[end - 1].tiles) APPEND(s.bands, s.n_bands, end);
    Lists packs = pack_all(&s, 1);
    if (thorough && !is_tight(&s, &packs)) tighten(&s, &packs);
    free(s.sums), free(s.bands);
    return packs;
}

void lists_free(Lists *lists) {
    free(lists->items), free(lists->starts);
    *lists = (Lists){0};
}
