/* The flags of every command, parsed and checked. Each field is the flag of the same name, unless noted; aliases,
 * DeepSpeed files and defaults are already resolved. A string that was not given is NULL. */
#pragma once
#include <stdint.h>

#include "base/json.h"
#include "data/data.h"
#include "dist/launch/launcher.h"
#include "kernels/kernels.h"
#include "model/config.h"

typedef enum { DEVICE_AUTO, DEVICE_CPU, DEVICE_CUDA } DeviceChoice;
typedef enum { TUNER_FULL, TUNER_LORA, TUNER_LORA_LLM } Tuner;
typedef enum { RATE_LINEAR, RATE_COSINE, RATE_CONSTANT, RATE_CONSTANT_WITH_WARMUP } RateSchedule;
typedef enum { REDUCE_TOKEN, REDUCE_SQUARE, REDUCE_SAMPLE } LossReduction;
typedef enum { EVERY_NEVER, EVERY_STEPS, EVERY_EPOCH } Strategy;
typedef enum { FAST_AUTO, FAST_ON, FAST_OFF } FastChoice;
typedef enum { OFFLOAD_NONE, OFFLOAD_OPTIMIZER, OFFLOAD_ALL } OffloadChoice;
typedef enum { RLHF_NONE, RLHF_DPO, RLHF_MPO, RLHF_SIMPO, RLHF_ORPO } RlhfType;

typedef struct Options {
    const char *command;
    Strings arguments; /* the words that are not flags: files of flags, explain's paths, repro's name, replay's run */

    /* The model */
    const char *model_name_or_path;    /* a folder: a hub name has been looked up in the local cache */
    const char *model_name;            /* not a flag: that folder or hub name, as it was given */
    Config *config;                    /* not a flag: the model's */
    int64_t vision_layers;             /* not a flag: so many run, by vision_select_layer */
    const char *conv_style, *template; /* one names the template in use, and the other is NULL */
    Str why_template;                  /* not a flag: follows "because" */
    const char *ps_version, *normalize_type;
    double down_sample_ratio, drop_path_rate;
    double router_aux_loss_coef; /* negative: as the config asks */
    int64_t vision_select_layer, unfreeze_vit_layers;
    bool freeze_llm, freeze_mlp, freeze_backbone, unfreeze_lm_head, bf16;

    /* LoRA */
    int64_t use_llm_lora, use_backbone_lora;
    Tuner tuner_type;
    int64_t lora_rank;
    double lora_alpha, lora_dropout; /* the dropout applies to use_llm_lora and use_backbone_lora too */
    bool use_rslora;
    Strings target_modules, modules_to_save;
    const char *adapters;
    bool merge_lora; /* save the final model whole, with the adapter merged in */

    /* The data. Its chat format, and its name above, are final once options_for_tokenizer() has run. */
    DataOptions data;
    const char *eval_meta_path;
    Strings val_dataset;

    /* Optimisation */
    int64_t max_steps, warmup_steps, per_device_train_batch_size;
    int64_t gradient_accumulation_steps; /* final once options_for_ranks() has run */
    int64_t global_batch_size;           /* 0: not given. Otherwise it sets the accumulation. */
    double num_train_epochs, learning_rate, weight_decay, warmup_ratio, max_grad_norm;
    double vit_lr, aligner_lr; /* negative: learning_rate */
    double adam_beta1, adam_beta2, adam_epsilon;
    RateSchedule lr_scheduler_type;
    LossReduction loss_reduction;
    bool decay_everything;       /* a DeepSpeed file defines the optimiser */
    int64_t max_nonfinite_steps; /* so many skipped updates in a row stop the run */

    /* Preference training, if data.pairs */
    RlhfType rlhf_type;
    Strings loss_type, loss_weights;
    double sigmoid_loss_weight, bco_pair_loss_weight, beta, label_smoothing, rpo_alpha, simpo_gamma, cpo_alpha;
    const char *ref_model, *ref_adapters;
    bool disable_dropout;
    PairLoss pair_loss;  /* not a flag: what those come to */
    double reward_scale; /* nor this: rewards are logged times the sum of the terms' weights, as by trl */

    /* The layout */
    DeviceChoice device;
    int64_t zero_stage, expert_parallel_size, sequence_parallel_size;
    OffloadChoice offload;
    int64_t recompute_layers; /* the lowest so many of each tower; -1: chosen from memory. --grad_checkpoint sets it. */
    int64_t packs_per_gather; /* 0: chosen from memory */
    int64_t memory_limit;     /* bytes a rank, given as 80GB or 76GiB; 0: the device's total less a reserve */
    int64_t ranks_per_node;   /* 0: from the hosts' names; in `plan`, 8 */
    int64_t chunk_rows;       /* 0: the device's default */
    int64_t expert_slices;    /* 0: from the size of a pack */
    int64_t nccl_channels;
    bool experts_by_cublas;
    FastChoice fast[FAST_KINDS];

    /* Files and logs */
    const char *output_dir; /* as it was given; `train` writes through Job.folder */
    const char *resume_from_checkpoint, *dump_grads;
    bool expects_checkpoint;                  /* from --resume_from_checkpoint True */
    bool legacy_flags;                        /* the first release's meanings, which docs/migrating.md lists */
    bool overwrite_output_dir, allow_changes; /* the second: resume although result-changing options differ */
    Strategy save_strategy, eval_strategy;
    double save_steps, eval_steps, logging_steps; /* below 1, a fraction of the run */
    double save_minutes;                          /* 0: no checkpoint by the clock */
    int64_t save_total_limit;                     /* 0: keep all */
    const char *metric_for_best_model;            /* a field of evaluations.jsonl; NULL if checkpoints are not ranked */
    bool greater_is_better, load_best_model_at_end, save_only_model;
    double eval_delay;           /* in the unit of eval_strategy */
    int64_t early_stop_interval; /* 0: never */
    bool tensorboard;            /* from --report_to */
    bool logging_first_step, eval_on_start;
    const char *logging_dir;

    NodeFlags nodes;

    /* Watching and debugging */
    double stall_timeout;
    const char *fault;
    bool debug, profile;

    /* For single commands */
    int64_t world_size;                    /* plan, data */
    bool json, list;                       /* plan: as JSON; with every operation */
    const char *dump;                      /* data */
    int64_t show;                          /* data; -1: none */
    bool decode;                           /* data */
    bool live;                             /* repro */
    int64_t step, rank;                    /* replay; rank -1: all */
    const char *prompt, *prompts, *report; /* generate: one question, or a JSONL file of them; selftest: its file */
    Strings image;                         /* generate */
    int64_t max_new_tokens;                /* generate */

    /* The parser's own: flags that only settle others, and what it noticed */
    const char *deepspeed;
    Strings report_to;
    const char *system, *loss_scale, *columns, *agent_template; /* as they were typed */
    bool disable_ignore_empty_think, strict;
    bool grad_checkpoint, gradient_checkpointing;
    bool packs_follow_max_length;
    bool from_swift; /* the model was named by --model, so ms-swift's defaults apply */
    bool help;       /* --help was among the words; nothing else was read */
    json_t *given;   /* the flags as the user set them, by native name */
    json_t *unused;  /* as keys: the flags that were accepted and have no effect */
    void **owned;    /* the blocks that the fields above point into */
    int n_owned;
} Options;

static inline bool has_reference(const Options *o) {
    return o->data.pairs && (o->rlhf_type == RLHF_DPO || o->rlhf_type == RLHF_MPO);
}

/* What is reported of preference pairs. */
typedef enum {
    REWARD_CHOSEN,
    REWARD_REJECTED,
    REWARD_MARGIN,
    REWARD_ACCURACY,
    LOG_P_CHOSEN,
    LOG_P_REJECTED,
    NLL_LOSS,
    PAIR_METRICS
} PairMetric;

extern const char *const PAIR_METRIC_NAMES[PAIR_METRICS]; /* trl's */

/* A run has the first so many: none if it is supervised, and the last only if that is part of its loss. */
int pair_metrics_in(const Options *options);

/* Parses the words after the command. On failure, the fields that start the watchdog are still usable. */
bool options_parse(Options *options, const char *command, int argc, char **argv, Error *err);
/* The same from an object of flags, such as options_json() gives. */
bool options_from_json(Options *options, const char *command, const json_t *flags, Error *err);
/* Settles and checks what depends on the number of ranks. */
bool options_for_ranks(Options *options, int ranks, Error *err);
/* The ranks that have packs of their own. A sequence-parallel group counts as one. */
static inline int options_data_ranks(const Options *o, int ranks) { return ranks / (int)o->sequence_parallel_size; }
/* Of one rank in one step. A micro-batch is one pack or, when packing, a pack for each of the batch. */
int64_t options_packs_per_step(const Options *options);
/* Makes the choice of a template final, and fails if the tokenizer lacks its tokens. */
bool options_for_tokenizer(Options *options, const Tokenizer *tokenizer, Error *err);
Str options_describe_template(const Options *options); /* its name, and why it was chosen */
void options_free(Options *options);

typedef enum {
    FLAGS_OF_RESULT, /* those that change the trained weights, but no paths, and not batch size or accumulation */
    FLAGS_OF_JOB,    /* all that must be equal on every rank: every flag of `train` but those for debugging */
} FlagSet;

/* A new object of the resulting values, by flag name. */
json_t *options_json(const Options *options, FlagSet set);
json_t *options_default_json(FlagSet set); /* the same, of the defaults */
/* The same of the flags that say how a model sees pictures. They are saved with it, and become the defaults of the
 * commands that use it. */
#define IMAGE_FLAGS_FILE "image_flags.json"
json_t *options_image_flags(const Options *options);
/* The same for its template and its --system, in the file where ms-swift keeps them too. */
#define PROMPT_FLAGS_FILE "args.json"
json_t *options_prompt_flags(const Options *options);
/* A few lines for start-up: the settings that result, and the flags that were accepted and have no effect. */
void options_describe(const Options *options, Text *appended);
/* The flags of a command, for --help. */
void options_help(const char *command, Text *appended);
