/* The flags of preference training: from InternVL's and ms-swift's to the one loss that the kernels take. */
#include <math.h>
#include <stdlib.h>

#include "base/number.h"
#include "train/flags/flags.h"

#define TERM_NAMES "sigmoid bco_pair hinge ipo sft" /* in the order of Term */
#define DPO_FLAGS "loss_type loss_weights sigmoid_loss_weight bco_pair_loss_weight"
#define REFERENCE_FLAGS "rpo_alpha ref_model ref_adapters"
#define SIMPO_FLAGS "simpo_gamma cpo_alpha"

/* A run's record names every flag, so a flag asks for something only if it differs from its default. */
static bool is_changed(const Options *o, const char *name) {
    Options defaults;
    flags_start(&defaults, o->command);
    json_t *usual = flag_value(&defaults, flag_named(name)), *value = flag_value(o, flag_named(name));
    bool changed = !json_equal(usual, value);
    json_decref(value);
    json_decref(usual);
    options_free(&defaults);
    return changed;
}

static bool refuse_changed(const Options *o, const char *names, const char *where, Error *err) {
    for (Str name; next_word(&names, &name);)
        if (is_changed(o, name.text)) return fail(err, "--%s acts only %s, or leave it out", name.text, where);
    return true;
}

static void note_changed(Options *o, const char *names, const char *why) {
    for (Str name; next_word(&names, &name);)
        if (is_changed(o, name.text)) flag_has_no_effect(o, strf("%s (%s)", name.text, why).text);
}

/* A list may be written with commas or as separate words. */
static Str joined(Strings list) {
    Str words = {""};
    for (int i = 0; i < list.count; i++) words = strf("%s %s", words.text, list.items[i]);
    for (char *comma = words.text; (comma = strchr(comma, ','));) *comma = ' ';
    return words;
}

static int count_words(const char *list) {
    int count = 0;
    for (Str word; next_word(&list, &word);) count++;
    return count;
}

static bool next_weight(const char **weights, double *weight, Error *err) {
    Str word;
    char *end;
    if (!next_word(weights, &word)) return true;
    *weight = strtod(word.text, &end);
    return (!*end && *weight >= 0 && isfinite(*weight)) ||
           fail(err, "--loss_weights %s: give a number of 0 or more", escaped(word.text).text);
}

static bool read_terms(Options *o, Error *err) {
    Str all_names = o->loss_type.count ? joined(o->loss_type) : strf("sigmoid"), all_weights = joined(o->loss_weights);
    const char *names = all_names.text, *weights = all_weights.text;
    int count = count_words(names);
    if (o->loss_weights.count && count_words(weights) != count)
        return fail(err, "--loss_weights has %d weights and --loss_type %d terms; give one weight for each term",
                    count_words(weights), count);
    if (count == 1 || o->loss_weights.count)
        note_changed(o, "sigmoid_loss_weight bco_pair_loss_weight",
                     count == 1 ? "there is only one term" : "--loss_weights decides");
    for (Str name; next_word(&names, &name);) {
        int term = word_index(TERM_NAMES, name.text);
        if (term < 0)
            return fail(err, "--loss_type %s: not supported; give one or more of: " TERM_NAMES,
                        escaped(name.text).text);
        if (term == TERM_IPO && count > 1)
            return fail(err, "--loss_type ipo cannot be mixed with other terms, since trainers disagree on what "
                             "that means; give it alone");
        double weight = 1;
        if (count > 1 && term == TERM_SIGMOID) weight = o->sigmoid_loss_weight;
        if (count > 1 && term == TERM_BCO_PAIR) weight = o->bco_pair_loss_weight;
        if (!next_weight(&weights, &weight, err)) return false;
        o->pair_loss.weights[term] += weight;
        o->pair_loss.per_label = term == TERM_IPO;
    }
    return true;
}

static bool settle_with_reference(Options *o, Error *err) {
    double *weights = o->pair_loss.weights;
    if (o->rlhf_type == RLHF_MPO) {
        note_changed(o, DPO_FLAGS, "--rlhf_type mpo fixes the terms");
        weights[TERM_SIGMOID] = 0.8;
        weights[TERM_BCO_PAIR] = 0.2;
        weights[TERM_SFT] = 1;
    } else if (!read_terms(o, err)) {
        return false;
    }
    for (Term term = 0; term < TERMS; term++) o->reward_scale += weights[term];
    weights[TERM_SFT] += o->rpo_alpha;
    if (o->reward_scale + o->rpo_alpha == 0)
        return fail(err, "every term of the loss has the weight 0; check --loss_type and its weights");
    return !o->ref_model || hub_find(o, "ref_model", &o->ref_model, err);
}

static bool settle_without_reference(Options *o, Error *err) {
    PairLoss *loss = &o->pair_loss;
    if (o->loss_type.count == 1 && word_index("sigmoid simpo", o->loss_type.items[0]) >= 0)
        flag_withdraw(o, "loss_type"); /* ms-swift's scripts may name what the type implies */
    o->reward_scale = 1;
    loss->per_label = true;
    if (o->rlhf_type == RLHF_SIMPO) {
        flag_imply(o, "beta", "2");
        loss->margin = o->simpo_gamma;
        loss->weights[TERM_SIGMOID] = 1;
        loss->weights[TERM_SFT] = o->cpo_alpha;
    } else {
        loss->weights[TERM_ODDS_RATIO] = 1;
        loss->weights[TERM_SFT] = 1;
    }
    return refuse_changed(o, DPO_FLAGS " " REFERENCE_FLAGS, "with a reference; give --rlhf_type dpo", err);
}

/* Only the last answer is scored, and a cut may not spoil it. */
static bool settle_scored_text(Options *o, Error *err) {
    flag_imply(o, "truncation_strategy", "delete");
    flag_imply(o, "loss_scale", ends_with(o->loss_scale, "think") ? "last_round+ignore_empty_think" : "last_round");
    return starts_with(o->loss_scale, "last_round") ||
           fail(err,
                "--loss_scale %s: preference training scores only the last answer; give last_round, or leave it out",
                o->loss_scale);
}

/* --max_length bounds each conversation, so a pack needs room for two. */
static bool settle_packs(Options *o, Error *err) {
    if (!o->data.use_packed_ds || !o->packs_follow_max_length || !flag_given(o, "max_packed_tokens")) return true;
    json_t *twice = json_integer(PAIR * o->data.max_packed_tokens);
    bool ok = flag_give(o, "max_packed_tokens", twice, NULL, err);
    json_decref(twice);
    return ok;
}

bool preference_settle(Options *o, Error *err) {
    if (o->loss_type.count == 1 && word_index("none", o->loss_type.items[0]) == 0) flag_withdraw(o, "loss_type");
    if (o->loss_type.count) flag_imply(o, "rlhf_type", "dpo");
    o->data.ignores_pairs = o->legacy_flags && o->rlhf_type == RLHF_NONE;
    if (o->rlhf_type == RLHF_NONE)
        return refuse_changed(o, DPO_FLAGS " " REFERENCE_FLAGS " " SIMPO_FLAGS " beta label_smoothing",
                              "in preference training; add --rlhf_type or --loss_type", err);
    if (!settle_scored_text(o, err)) return false;
    if (!command_is(o, "train plan data eval")) return true; /* the others may be given a run's flags */
    o->data.pairs = true;
    if (!(has_reference(o) ? settle_with_reference(o, err) : settle_without_reference(o, err))) return false;
    o->pair_loss.beta = o->beta;
    o->pair_loss.smoothing = o->label_smoothing;
    o->pair_loss.mean_label_weight = 1;
    if (o->rlhf_type != RLHF_SIMPO) note_changed(o, SIMPO_FLAGS, "it is SimPO's");
    if (o->pair_loss.weights[TERM_SIGMOID] == 0) note_changed(o, "label_smoothing", "there is no sigmoid term");
    if (o->disable_dropout && flag_given(o, "lora_dropout") && o->lora_dropout > 0)
        flag_has_no_effect(o, "lora_dropout (without --disable_dropout False)");
    return settle_packs(o, err);
}

const char *const PAIR_METRIC_NAMES[PAIR_METRICS] = {[REWARD_CHOSEN] = "rewards/chosen",
                                                     [REWARD_REJECTED] = "rewards/rejected",
                                                     [REWARD_MARGIN] = "rewards/margins",
                                                     [REWARD_ACCURACY] = "rewards/accuracies",
                                                     [LOG_P_CHOSEN] = "logps/chosen",
                                                     [LOG_P_REJECTED] = "logps/rejected",
                                                     [NLL_LOSS] = "nll_loss"};

int pair_metrics_in(const Options *o) {
    if (!o->data.pairs) return 0;
    return o->pair_loss.weights[TERM_SFT] > 0 ? PAIR_METRICS : NLL_LOSS;
}

void preference_describe(const Options *o, Text *text) {
    if (!o->data.pairs) return;
    const char *names = "sigmoid bco_pair hinge ipo nll odds_ratio", *before = "loss:";
    Str name;
    for (Term term = 0; next_word(&names, &name); term++) {
        if (o->pair_loss.weights[term] == 0) continue;
        text_printf(text, "%s %g x %s", before, o->pair_loss.weights[term], name.text);
        before = " +";
    }
    text_printf(text, ", with beta %g; batches and epochs count pairs\n", o->beta);
    if (o->pair_loss.weights[TERM_SFT] > 0 && o->loss_reduction == REDUCE_TOKEN && !flag_given(o, "loss_reduction") &&
        o->per_device_train_batch_size == 1 && !o->data.use_packed_ds)
        text_printf(text, "Note: nll is a mean over all of a step's tokens. With one pair in a micro-batch, other "
                          "trainers weigh each pair alike, as --loss_reduction sample does\n");
}
