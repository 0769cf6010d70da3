/* A pack opens with the longest sample left, takes random ones until one does not fit, and is topped up with the best
 * fits. If it still has room it is tried again, and the fullest try is kept. */
#include "data/packer.h"

#include <math.h>
#include <stdbool.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/number.h"
#include "base/progress.h"
#include "base/random.h"

enum { DRAWS_A_PACK = 128 };           /* no new try starts after so many samples were taken */
static const double FULL_PACK = 0.998; /* ends the tries */
static const double FULL_EPOCH = 0.99; /* below this, a less random packing gets its chance */

/* The samples not yet packed. */
typedef struct {
    const SizeClass *classes;
    int32_t n_classes, *bands, n_bands; /* a band is the classes of one tile count; bands[b] is its end */
    int64_t *sums;                      /* (n_classes + 1) a Fenwick tree of the counts */
    Capacity left, limit;
    double row_worth, tile_worth; /* the scarcer of the two fills a pack at a worth of 1 */
    uint64_t key, draws;
} Stock;

typedef struct {
    int32_t *classes;
    Capacity used;
} Try;

static void restock(Stock *s, int32_t class, int64_t count) {
    for (int32_t i = class + 1; i <= s->n_classes; i += i & -i) s->sums[i] += count;
    s->left.samples += count, s->left.rows += count * s->classes[class].rows,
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

static double worth(const Stock *s, int64_t rows, int64_t tiles) { return rows * s->row_worth + tiles * s->tile_worth; }

/* The worthiest class that has a sample left and fits, or -1. */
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
        if (class >= first && (best < 0 || worth(s, s->classes[class].rows, s->classes[class].tiles) >
                                               worth(s, s->classes[best].rows, s->classes[best].tiles)))
            best = class;
    }
    return best;
}

static void take(Stock *s, Try *try, int32_t class) {
    restock(s, class, -1);
    APPEND(try->classes, try->used.samples, class);
    try->used.rows += s->classes[class].rows, try->used.tiles += s->classes[class].tiles;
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

static Try next_pack(Stock *s, bool greedy_first) {
    const double minor = 1e-3; /* the other resource breaks ties */
    bool tiles_are_scarcer = (double)s->left.tiles * s->limit.rows > (double)s->left.rows * s->limit.tiles;
    s->row_worth = (tiles_are_scarcer ? minor : 1) / s->limit.rows;
    s->tile_worth = (tiles_are_scarcer ? 1 : minor) / max64(1, s->limit.tiles);
    Try best = try_pack(s, !greedy_first);
    for (int64_t taken = best.used.samples;
         taken < DRAWS_A_PACK && worth(s, best.used.rows, best.used.tiles) < FULL_PACK;) {
        Try try = try_pack(s, true);
        taken += try.used.samples + 1;
        bool better = worth(s, try.used.rows, try.used.tiles) > worth(s, best.used.rows, best.used.tiles);
        free(better ? best.classes : try.classes);
        if (better) best = try;
    }
    return best;
}

/* Empties the stock, after filling it from the classes. *fill is of the scarcer resource. */
static Lists pack_all(Stock *s, bool greedy_first, double *fill) {
    for (int32_t class = 0; class < s->n_classes; class ++) restock(s, class, s->classes[class].count);
    double fewest = fmax(ceil_div(s->left.rows, s->limit.rows), ceil_div(s->left.tiles, max64(1, s->limit.tiles)));
    Lists packs = {NEW(int32_t, s->left.samples), NEW(int64_t, s->left.samples + 1), 0};
    for (int64_t at = 0; s->left.samples > 0; packs.starts[++packs.count] = at, progress_tick()) {
        Try pack = next_pack(s, greedy_first);
        for (int64_t i = 0; i < pack.used.samples; i++) restock(s, packs.items[at++] = pack.classes[i], -1);
        free(pack.classes);
    }
    *fill = packs.count ? fewest / packs.count : 1;
    return packs;
}

Lists pack_classes(const SizeClass *classes, int32_t n_classes, Capacity limit, uint64_t key) {
    Stock s = {classes, n_classes, .sums = NEW(int64_t, n_classes + 1), .limit = limit, .key = key};
    for (int32_t end = 1; end <= n_classes; end++)
        if (end == n_classes || classes[end].tiles != classes[end - 1].tiles) APPEND(s.bands, s.n_bands, end);
    double fill;
    Lists mixed = pack_all(&s, false, &fill),
          tight = fill < FULL_EPOCH ? pack_all(&s, true, &fill) : (Lists){.count = INT64_MAX};
    bool is_tighter = tight.count < mixed.count;
    lists_free(is_tighter ? &mixed : &tight);
    free(s.sums), free(s.bands);
    return is_tighter ? tight : mixed;
}

void lists_free(Lists *lists) {
    free(lists->items), free(lists->starts);
    *lists = (Lists){0};
}

static int largest_first(const void *left, const void *right) {
    const Card *a = left, *b = right;
    return a->size != b->size ? (a->size < b->size) - (a->size > b->size) : (a->id > b->id) - (a->id < b->id);
}

void deal(Card *cards, int64_t rounds, int64_t hands) {
    qsort(cards, rounds * hands, sizeof *cards, largest_first);
    Card *order = NEW(Card, hands), *round = NEW(Card, hands); /* order: a hand, with its cost negated as its size */
    for (int64_t hand = 0; hand < hands; hand++) order[hand].id = hand;
    for (Card *next = cards; next < cards + rounds * hands; next += hands) {
        memcpy(round, next, hands * sizeof *round);
        for (int64_t i = 0; i < hands; i++) next[order[i].id] = round[i], order[i].size -= round[i].cost;
        qsort(order, hands, sizeof *order, largest_first);
    }
    free(order), free(round);
}

/* Makes the swap that most lowers the greater of the two hands' costs, if there is one. */
static bool relieve_costliest(Card *cards, int64_t count, double *costs, int64_t hands) {
    int64_t top = 0, give = -1, get = -1;
    for (int64_t hand = 1; hand < hands; hand++) top = costs[hand] > costs[top] ? hand : top;
    double most = 1e-4 * costs[top];
    for (int64_t mine = top; mine < count; mine += hands)
        for (int64_t other = 0; other < count; other++) {
            double moved = cards[mine].cost - cards[other].cost,
                   gain = fmin(moved, costs[top] - costs[other % hands] - moved);
            if (gain > most) most = gain, give = mine, get = other;
        }
    if (give < 0) return false;
    Card given = cards[give], got = cards[get];
    costs[top] -= given.cost - got.cost, costs[get % hands] += given.cost - got.cost;
    cards[give] = got, cards[get] = given;
    return true;
}

void even_out(Card *cards, int64_t rounds, int64_t hands) {
    enum { MOST_COMPARISONS = 1 << 24 };
    double *costs = NEW(double, hands);
    for (int64_t i = 0; i < rounds * hands; i++) costs[i % hands] += cards[i].cost;
    for (int64_t swaps = MOST_COMPARISONS / (rounds * rounds * hands);
         swaps > 0 && relieve_costliest(cards, rounds * hands, costs, hands);)
        swaps--;
    free(costs);
}
