/* Dealing by cost: samples to packs, and packs to consumers. Pure arithmetic: no dataset, no file. */
#pragma once
#include <stdint.h>

typedef struct {
    int64_t id;
    double size, cost;
} Card;

/* Deals rounds * hands cards, reordering them so that hand h holds cards[r * hands + h] for each round r. Each round
 * takes the largest sizes left, and gives the largest to the hand of least cost. */
void deal(Card *cards, int64_t rounds, int64_t hands);
/* Swaps dealt cards while that narrows the gap between two hands. Returns the highest hand's cost over the mean. */
double even_out(Card *cards, int64_t rounds, int64_t hands);
