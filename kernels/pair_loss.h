/* The loss of one preference pair, and its derivatives. Both back ends weigh the labels by it, and the host reports it.
 * docs/preference.md has the formulas. Arrays of two are by CHOSEN and REJECTED. */
#pragma once
#include <math.h>

#include "base/batch.h"
#include "base/random.h"
#include "kernels/kernels.h"

typedef struct {
    double log_p[PAIR], reference[PAIR]; /* sums over the answer's labels, by the model and by the reference */
    double labels[PAIR];
} PairScore;

typedef struct {
    double loss;
    double d_log_p[PAIR];
    double rewards[PAIR];
} PairOutcome;

static inline HOST_AND_DEVICE double softplus_of(double x) { return fmax(x, 0.0) + log1p(exp(-fabs(x))); }
static inline HOST_AND_DEVICE double sigmoid_of(double x) { return exp(-softplus_of(-x)); }

/* Until its last lines, pair_loss() keeps in d_log_p the derivatives by the rewards. */
static inline HOST_AND_DEVICE void add_term(PairOutcome *out, double weight, double loss, double d_a, double d_b) {
    if (weight == 0) return;
    out->loss += weight * loss;
    out->d_log_p[CHOSEN] += weight * d_a;
    out->d_log_p[REJECTED] += weight * d_b;
}

/* ORPO's term. A reward is beta times the mean log-probability p, whose odds are e^p / (1 - e^p). */
static inline HOST_AND_DEVICE void add_odds_ratio(PairOutcome *out, double weight, double beta) {
    double p = out->rewards[CHOSEN] / beta, q = out->rewards[REJECTED] / beta;
    double not_p = fmax(-expm1(p), 1e-7), not_q = fmax(-expm1(q), 1e-7); /* a loss in fp32 can round to 0 */
    double log_odds = p - q - log(not_p) + log(not_q), slope = sigmoid_of(-log_odds);
    add_term(out, weight, beta * softplus_of(-log_odds), -slope / not_p, slope / not_q);
}

static inline HOST_AND_DEVICE PairOutcome pair_loss(const PairLoss *l, PairScore s) {
    PairOutcome out = {0, {0, 0}, {0, 0}};
    double scales[PAIR];
    for (int i = 0; i < PAIR; i++) {
        scales[i] = l->per_label ? l->beta / s.labels[i] : l->beta;
        /* The reference is kept in fp32. Rounded alike, a model that equals it has rewards of exactly 0. */
        out.rewards[i] = scales[i] * ((double)(float)s.log_p[i] - s.reference[i]);
    }
    double a = out.rewards[CHOSEN], b = out.rewards[REJECTED], h = a - b - l->margin, mean = l->mean_reward;

    double smoothed = softplus_of(-h) + l->smoothing * h, slope = sigmoid_of(-h) - l->smoothing;
    add_term(&out, l->weights[TERM_SIGMOID], smoothed, -slope, slope);
    add_term(&out, l->weights[TERM_BCO_PAIR], softplus_of(mean - a) + softplus_of(b - mean), -sigmoid_of(mean - a),
             sigmoid_of(b - mean));
    if (!(h >= 1)) add_term(&out, l->weights[TERM_HINGE], 1 - h, -1, 1); /* a NaN enters */
    double u = (h - 0.5) / l->beta;
    add_term(&out, l->weights[TERM_IPO], u * u, 2 * u / l->beta, -2 * u / l->beta);
    add_odds_ratio(&out, l->weights[TERM_ODDS_RATIO], l->beta);
    for (int i = 0; i < PAIR; i++) out.d_log_p[i] *= scales[i];

    double nll = l->weights[TERM_SFT] * pow(s.labels[CHOSEN], -l->length_power) / l->mean_label_weight;
    out.loss -= nll * s.log_p[CHOSEN];
    out.d_log_p[CHOSEN] -= nll;
    return out;
}

/* On the host. */
static inline PairScore pair_score(const PairWeightsArgs *a, int64_t pair) {
    PairScore score;
    for (int i = 0; i < PAIR; i++) {
        const int32_t *first = a->first_label + PAIR * pair + i;
        score.log_p[i] = 0;
        for (int32_t label = first[0]; label < first[1]; label++) score.log_p[i] -= a->losses[label];
        score.reference[i] = a->references[PAIR * pair + i];
        score.labels[i] = first[1] - first[0];
    }
    return score;
}
