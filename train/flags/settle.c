/* From the flags that were given to the settings that result: defaults that follow from other flags, and the
 * combinations that are refused. model.c has those that follow from the model. */
#include "train/options.h"

#include <math.h>
#include <stdlib.h>

#include "base/file.h"
#include "base/number.h"
#include "model/families/families.h"
#include "train/flags/flags.h"
#include "train/output/folder.h"

enum { EVERY_LAYER = 1024, SWIFT_BATCH = 16 };

bool command_is(const Options *options, const char *commands) { return word_index(commands, options->command) >= 0; }

static void imply_swift(Options *options) {
    static const char *const defaults[][2] = {
        {"freeze_backbone", "True"}, {"freeze_mlp", "True"},       {"per_device_train_batch_size", "1"},
        {"weight_decay", "0.1"},     {"adam_beta2", "0.95"},       {"lr_scheduler_type", "cosine"},
        {"logging_steps", "5"},      {"router_aux_loss_coef", "0"}};
    for (int i = 0; i < COUNT_OF(defaults); i++)
        if (model_takes(options, defaults[i][0])) flag_imply(options, defaults[i][0], defaults[i][1]);
    if (!options->use_llm_lora && !options->use_backbone_lora) flag_imply(options, "tuner_type", "lora");
    flag_imply(options, "learning_rate", options->tuner_type == TUNER_FULL ? "1e-5" : "1e-4");
    model_imply_type(options);
    int64_t length = options->config->text.max_positions;
    if (length) {
        flag_imply(options, "max_seq_length", strf("%ld", length).text);
        flag_imply(options, "max_packed_tokens", strf("%ld", length).text);
    }
    if (options->data.use_packed_ds) /* it has no limit on tiles but the length, and a tile takes at least a token */
        flag_imply(options, "num_images_expected", strf("%ld", options->data.max_packed_tokens).text);
    const char *name = options->model_name + strlen(path_parent(options->model_name).text);
    flag_imply(options, "output_dir", strf("output/%s", *name == '/' ? name + 1 : options->model_name).text);
}

static void settle_evaluation(Options *options) {
    bool has_set = options->eval_meta_path || options->val_dataset.count || options->data.split_dataset_ratio > 0;
    if (!flag_given(options, "eval_steps")) options->eval_steps = options->save_steps;
    if (!flag_given(options, "eval_strategy")) {
        bool by_steps = flag_given(options, "eval_steps") || options->save_strategy == EVERY_STEPS;
        options->eval_strategy = by_steps ? EVERY_STEPS : EVERY_EPOCH;
    } else if (!has_set && options->eval_strategy != EVERY_NEVER) {
        flag_has_no_effect(options, "eval_strategy (there is no evaluation set)");
    }
    if (!has_set) options->eval_strategy = EVERY_NEVER;
    if (!has_set && options->eval_on_start) flag_has_no_effect(options, "eval_on_start (there is no evaluation set)");
}

static void settle_files(Options *options) {
    for (int i = 0; i < options->report_to.count; i++) {
        int index = word_index("none tensorboard all", options->report_to.items[i]);
        options->tensorboard |= index > 0;
        if (index < 0)
            flag_has_no_effect(options, strf("report_to %s", escaped(options->report_to.items[i]).text).text);
    }
    const char *resume = options->resume_from_checkpoint; /* Hugging Face's True means the newest */
    if (resume && truth_of(resume) >= 0 && !path_exists(resume)) {
        options->expects_checkpoint = truth_of(resume);
        if (options->expects_checkpoint) options->overwrite_output_dir = false;
        flag_withdraw(options, "resume_from_checkpoint");
    }
}

/* The first release's runs have no such key. */
static void keep_legacy_flags_of_run(Options *options) {
    json_t *identity = command_is(options, "train plan data") ? identity_to_resume(options) : NULL;
    if (identity && !json_is_false(json_member(identity, "legacy_flags"))) flag_imply(options, "legacy_flags", "True");
    json_decref(identity);
}

static void ignore_as_first_release(Options *options) {
    const char *names = "save_only_model strict eval_delay";
    for (Str name; next_word(&names, &name);) {
        if (!flag_given(options, name.text)) continue;
        flag_withdraw(options, name.text);
        flag_has_no_effect(options, strf("%s (under --legacy_flags)", name.text).text);
    }
}

static void settle_strictness(Options *options) {
    if (flag_given(options, "strict") && !flag_imply(options, "max_bad_samples", options->strict ? "0" : "1e12"))
        flag_has_no_effect(options, "strict (--max_bad_samples decides)");
}

static void settle_recomputation(Options *options) {
    if (flag_given(options, "recompute_layers")) return;
    if (flag_given(options, "grad_checkpoint") || flag_given(options, "gradient_checkpointing"))
        options->recompute_layers = options->grad_checkpoint || options->gradient_checkpointing ? EVERY_LAYER : 0;
}

static bool check_sign(const char *name, double value, const char *meaning, Error *err) {
    return value >= 0 || value == -1 || fail(err, "--%s is negative; give 0 or more, or -1 for %s", name, meaning);
}

static bool check_order(const char *low_name, int64_t low, const char *high_name, int64_t high, Error *err) {
    return low <= high ||
           fail(err, "--%s %ld is above --%s %ld; lower the first or raise the second", low_name, low, high_name, high);
}

static bool check_count(const char *name, double value, Error *err) {
    return value < 1 || value == floor(value) ||
           fail(err, "--%s %.15g: give a whole number, or a share below 1", name, value);
}

static bool check(const Options *options, Error *err) {
    const DataOptions *data = &options->data;
    bool has_data = data->meta_path || data->dataset.count;
    if (command_is(options, "eval")) has_data |= options->eval_meta_path || options->val_dataset.count;
    if (!has_data && command_is(options, "train data eval"))
        return fail(err, "`%s` needs data; give --meta_path FILE or --dataset FILE...", options->command);
    if (options->max_steps == 0) return fail(err, "--max_steps 0: give at least 1, or -1 to count in epochs");
    return check_sign("router_aux_loss_coef", options->router_aux_loss_coef, "what the config asks", err) &&
           check_sign("vit_lr", options->vit_lr, "--learning_rate", err) &&
           check_sign("aligner_lr", options->aligner_lr, "--learning_rate", err) &&
           check_order("min_dynamic_patch", data->min_dynamic_patch, "max_dynamic_patch", data->max_dynamic_patch,
                       err) &&
           check_order("image_min_token_num", data->image_min_token_num, "image_max_token_num",
                       data->image_max_token_num, err) &&
           check_order("min_num_frame", data->min_num_frame, "max_num_frame", data->max_num_frame, err) &&
           check_count("save_steps", options->save_steps, err) && check_count("eval_steps", options->eval_steps, err) &&
           check_count("logging_steps", options->logging_steps, err) &&
           check_count("max_bad_samples", data->max_bad_samples, err);
}

static bool check_ranking(const Options *o, const char *flag, bool is_known, Error *err) {
    if (!is_known)
        return fail(err, "--metric_for_best_model %s: not supported; give loss, token_acc or exact_match%s",
                    escaped(o->metric_for_best_model).text,
                    o->data.pairs ? ", or a field of evaluations.jsonl such as rewards/accuracies" : "");
    if (o->eval_strategy == EVERY_NEVER || o->save_strategy == EVERY_NEVER)
        return fail(err,
                    "--%s needs checkpoints that are evaluated; give --val_dataset or --split_dataset_ratio, and let "
                    "neither --save_strategy nor --eval_strategy be no",
                    flag);
    bool in_whole_steps = o->save_strategy == EVERY_STEPS && o->save_steps >= 1 && o->eval_steps >= 1;
    bool is_aligned =
        o->save_strategy == o->eval_strategy && (!in_whole_steps || fmod(o->save_steps, o->eval_steps) == 0);
    return is_aligned || !o->load_best_model_at_end ||
           fail(err, "--load_best_model_at_end needs each checkpoint to be evaluated; make --save_strategy the same as "
                     "--eval_strategy, and --save_steps a multiple of --eval_steps");
}

/* ms-swift always keeps the best checkpoint. The metric is refused only where a decision depends on it. */
static bool settle_ranking(Options *o, Error *err) {
    bool decides = o->load_best_model_at_end || o->early_stop_interval;
    if (decides || o->from_swift) flag_imply(o, "metric_for_best_model", "loss");
    if (!o->metric_for_best_model) {
        if (flag_given(o, "greater_is_better")) flag_has_no_effect(o, "greater_is_better");
        return true;
    }
    if (starts_with(o->metric_for_best_model, "eval_")) o->metric_for_best_model += strlen("eval_");
    const char *metric = o->metric_for_best_model;
    bool is_loss = ends_with(metric, "loss");
    bool is_known =
        strcmp(metric, "loss") == 0 || strcmp(metric, "token_acc") == 0 || strcmp(metric, "exact_match") == 0;
    for (int i = 0; i < pair_metrics_in(o); i++) is_known |= strcmp(metric, PAIR_METRIC_NAMES[i]) == 0;
    bool is_of_run = command_is(o, "train plan data") && (o->data.meta_path || o->data.dataset.count);
    const char *flag = o->load_best_model_at_end ? "load_best_model_at_end" : "early_stop_interval";
    if (decides && is_of_run && !check_ranking(o, flag, is_known, err)) return false;
    bool is_evaluated = o->eval_strategy != EVERY_NEVER && o->save_strategy != EVERY_NEVER;
    if (is_known && is_evaluated && (decides || !o->legacy_flags)) {
        flag_imply(o, "greater_is_better", is_loss ? "False" : "True");
    } else {
        if (flag_given(o, "metric_for_best_model")) flag_has_no_effect(o, "metric_for_best_model");
        flag_withdraw(o, "metric_for_best_model");
    }
    return true;
}

static int64_t fewest_ranks(const Options *options) {
    int64_t ranks = options->sequence_parallel_size;
    while (ranks % options->expert_parallel_size) ranks += options->sequence_parallel_size;
    return ranks;
}

/* `plan` and `data` size the job that `train` would start from the same flags and variables. Where those name no
 * ranks, `data` takes the fewest that the job's groups need: what is wrong with the records does not depend on them. */
static bool imply_ranks(Options *options, Error *err) {
    NodeFlags f = options->nodes;
    if (!node_flags_complete(&f, err)) return false;
    int64_t ranks = max64(f.nnodes, 1) * max64(f.nproc_per_node, 1);
    if (ranks == 1 && command_is(options, "data")) ranks = fewest_ranks(options);
    flag_imply(options, "world_size", strf("%ld", ranks).text);
    if (f.nnodes > 1 && f.nproc_per_node) flag_imply(options, "ranks_per_node", strf("%ld", f.nproc_per_node).text);
    return true;
}

static bool settle(Options *options, Error *err) {
    if (command_is(options, "plan data") && !imply_ranks(options, err)) return false;
    if (command_is(options, "repro") && options->live) flag_imply(options, "stall_timeout", "5");
    if (!flag_serves(flag_named("model_name_or_path"), options->command)) return true;
    if (!model_find(options, err)) return false;
    if (command_is(options, "tokenize")) return true;
    if (!model_read_config(options, err)) return false;
    if (options->deepspeed && !deepspeed_apply(options, err)) return false;
    if (options->from_swift) imply_swift(options);
    settle_files(options);
    keep_legacy_flags_of_run(options);
    if (options->legacy_flags) ignore_as_first_release(options);
    if (options->save_strategy == EVERY_NEVER || options->save_only_model) flag_imply(options, "save_minutes", "0");
    settle_strictness(options);
    if (!template_settle(options, err) || !preference_settle(options, err)) return false;
    if (!prompt_settle(options, err) || !model_imply(options, err)) return false;
    if (options->data.use_packed_ds) flag_imply(options, "per_device_train_batch_size", "1");
    options->data.decode = options->decode || options->dump; /* a dump holds only samples that decode */
    settle_evaluation(options);
    settle_recomputation(options);
    return check(options, err) && settle_ranking(options, err) && tuner_settle(options, err) &&
           model_settle(options, err);
}

bool options_parse(Options *options, const char *command, int argc, char **argv, Error *err) {
    flags_start(options, command);
    for (int i = 0; i < argc; i++) options->help |= word_index("--help -h", argv[i]) >= 0;
    return options->help || (flags_read_words(options, argc, argv, err) && settle(options, err));
}

bool options_from_json(Options *options, const char *command, const json_t *flags, Error *err) {
    flags_start(options, command);
    return flags_read_object(options, flags, NULL, err) && settle(options, err);
}

static bool settle_accumulation(Options *options, int ranks, Error *err) {
    int64_t at_once = ranks * options->per_device_train_batch_size, global = options->global_batch_size;
    if (!flag_given(options, "gradient_accumulation_steps") && (global || options->from_swift))
        options->gradient_accumulation_steps = ceil_div(global ? global : SWIFT_BATCH, at_once);
    if (!global || global == at_once * options->gradient_accumulation_steps) return true;
    return fail(err,
                "a step of %ld (--global_batch_size, or train_batch_size in the ZeRO file) is not %d %s x "
                "--per_device_train_batch_size %ld x --gradient_accumulation_steps %ld; change one of them",
                global, ranks, options->sequence_parallel_size > 1 ? "groups" : "ranks",
                options->per_device_train_batch_size, options->gradient_accumulation_steps);
}

static bool check_sequence_parallelism(const Options *options, int ranks, Error *err) {
    const TextConfig *text = &options->config->text;
    int64_t size = options->sequence_parallel_size;
    if (ranks % size == 0 && heads_divide(text, size)) return true;
    Text sizes = {0};
    text_printf(&sizes, "1");
    for (int n = 2; n <= ranks; n++)
        if (ranks % n == 0 && heads_divide(text, n)) text_printf(&sizes, ", %d", n);
    Str undivided = strf("the model's %ld query heads", text->attention.heads);
    if (text->deltanet.key_heads % size) undivided = strf("DeltaNet's %ld key heads", text->deltanet.key_heads);
    if (heads_divide(text, size))
        undivided = strf("the number of ranks%s, which is %d",
                         command_is(options, "plan data") ? " (--world_size)" : "", ranks);
    error_set(err, "--sequence_parallel_size %ld does not divide %s; the sizes that work here are: %s", size,
              undivided.text, sizes.data);
    free(sizes.data);
    return false;
}

bool options_for_ranks(Options *options, int ranks, Error *err) {
    if (!command_is(options, "train plan data eval")) {
        options->sequence_parallel_size = 1; /* the others run as one process, and may be given a run's flags */
        return true;
    }
    if (ranks % options->expert_parallel_size != 0)
        return fail(err, "--expert_parallel_size %ld does not divide the %d ranks; give a divisor of that number",
                    options->expert_parallel_size, ranks);
    return check_sequence_parallelism(options, ranks, err) &&
           settle_accumulation(options, options_data_ranks(options, ranks), err);
}

int64_t options_packs_per_step(const Options *options) {
    bool counts_packs = options->data.use_packed_ds && !options->legacy_flags;
    return options->gradient_accumulation_steps * (counts_packs ? options->per_device_train_batch_size : 1);
}

void options_free(Options *options) {
    for (int i = 0; i < options->n_owned; i++) free(options->owned[i]);
    free(options->owned);
    config_free(options->config);
    json_decref((json_t *)options->data.columns);
    json_decref(options->given);
    json_decref(options->unused);
    *options = (Options){0};
}
