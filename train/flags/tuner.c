/* The flags that choose between full training and LoRA: which of them act under each --tuner_type. */
#include "base/number.h"
#include "train/flags/flags.h"

/* As in ms-swift, it takes only the rank and alpha from the flags. */
static void settle_lora_llm(Options *options) {
    static const char *const fixed[][2] = {
        {"freeze_llm", "False"}, {"freeze_mlp", "False"},  {"freeze_backbone", "False"}, {"lora_dropout", "0"},
        {"use_rslora", "False"}, {"target_modules", NULL}, {"modules_to_save", NULL}};
    for (int i = 0; i < COUNT_OF(fixed); i++) {
        const char *name = fixed[i][0];
        json_t *given = json_incref(json_object_get(options->given, name));
        flag_withdraw(options, name);
        if (fixed[i][1]) flag_imply(options, name, fixed[i][1]);
        json_t *used = flag_value(options, flag_named(name));
        if (given && !json_equal(given, used)) flag_has_no_effect(options, strf("%s (lora_llm ignores it)", name).text);
        json_decref(used);
        json_decref(given);
    }
}

/* A flag that asks for nothing counts as absent, since scripts pass it whatever they train. */
static void withdraw_empty_requests(Options *options) {
    Strings saved = options->modules_to_save;
    if (!saved.count || (saved.count == 1 && word_index("none false", saved.items[0]) >= 0))
        flag_withdraw(options, "modules_to_save");
    if (!options->use_rslora) flag_withdraw(options, "use_rslora");
}

static bool check_lora_flags_act(Options *options, Error *err) {
    const char *names = "lora_rank lora_alpha target_modules use_rslora modules_to_save";
    for (Str name; next_word(&names, &name);) {
        if (!flag_given(options, name.text)) continue;
        if (options->adapters)
            flag_has_no_effect(options, strf("%s (--adapters decides)", name.text).text);
        else if (options->tuner_type == TUNER_FULL && flag_given(options, "tuner_type"))
            flag_has_no_effect(options, name.text);
        else if (options->tuner_type == TUNER_FULL)
            return fail(err, "--%s acts only with --tuner_type lora; add that, or leave it out", name.text);
    }
    return true;
}

/* Under --model both parts are frozen by default, which a rate does not undo. */
static void note_idle_rate(Options *o, const char *rate, bool is_frozen, const char *freeze_flag) {
    if (!flag_given(o, rate)) return;
    if (!o->config->vision.layers)
        flag_has_no_effect(o, rate);
    else if (is_frozen && !o->adapters && !o->modules_to_save.count) /* either may train a frozen part */
        flag_has_no_effect(o, strf("%s (without --%s False)", rate, freeze_flag).text);
}

static void note_unadaptable_projector(Options *o) {
    const ConnectorNames *names = o->config->connector.names;
    if (o->tuner_type == TUNER_LORA && names && names->matrix && flag_given(o, "freeze_mlp") && !o->freeze_mlp)
        flag_has_no_effect(o, "freeze_aligner (LoRA cannot adapt this projector; --modules_to_save trains it whole)");
}

bool tuner_settle(Options *options, Error *err) {
    if (options->tuner_type != TUNER_FULL && (options->use_llm_lora || options->use_backbone_lora))
        return fail(err, "--tuner_type %s contradicts --use_llm_lora and --use_backbone_lora; ask for LoRA in one way",
                    options->tuner_type == TUNER_LORA ? "lora" : "lora_llm");
    if (options->use_backbone_lora && options->unfreeze_vit_layers)
        return fail(
            err, "--unfreeze_vit_layers cannot train layers that have adapters; leave out it or --use_backbone_lora");
    withdraw_empty_requests(options);
    if (options->tuner_type == TUNER_LORA_LLM) settle_lora_llm(options);
    bool tower_is_frozen = options->freeze_backbone && !options->unfreeze_vit_layers && !options->use_backbone_lora;
    note_idle_rate(options, "vit_lr", tower_is_frozen, "freeze_vit");
    note_idle_rate(options, "aligner_lr", options->freeze_mlp, "freeze_aligner");
    note_unadaptable_projector(options);
    return check_lora_flags_act(options, err);
}
