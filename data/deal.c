#include "data/deal.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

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

/* Tries the cards one place apart, then two, and so on, until no pair is worth a swap. */
double even_out(Card *cards, int64_t rounds, int64_t hands) {
    enum { MOST_COMPARISONS = 1 << 21 };
    int64_t count = rounds * hands;
    double *costs = NEW(double, hands);
    for (int64_t i = 0; i < count; i++) costs[i % hands] += cards[i].cost;
    for (int64_t apart = 1, idle = 0; idle < count && apart * count <= MOST_COMPARISONS; apart++, idle++)
        for (int64_t a = 0; a < count; a++) {
            int64_t b = (a + apart) % count;
            Card given = cards[a];
            double moved = given.cost - cards[b].cost, gap = costs[a % hands] - costs[b % hands];
            if (moved <= 0 || moved >= 0.999 * gap) continue;
            costs[a % hands] -= moved, costs[b % hands] += moved;
            cards[a] = cards[b], cards[b] = given, idle = 0;
        }
    double highest = 0, total = 0;
    for (int64_t hand = 0; hand < hands; hand++) highest = fmax(highest, costs[hand]), total += costs[hand];
    free(costs);
    return total > 0 ? highest * hands / total : 1;
}
