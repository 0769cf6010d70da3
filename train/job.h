/* A model on a device, sharded among the ranks, with its data and its plans: what train, eval, generate and replay all
 * start from. Every rank calls these functions together, in the order below, and gets the same answer. */
#pragma once
#include "train/corpus.h"
#include "train/memory.h"

typedef struct {
    Plan step, update, evaluation;
    uint64_t hash; /* of these, and of the choices behind them */
} Plans;

/* Compiles and verifies them. This one needs no other rank. */
bool plans_compile(Plans *plans, const Memory *memory, const Settings *settings, Error *err);
void plans_free(Plans *plans);

typedef struct {
    double sum;
    int64_t count;
} RunningMean;

/* Where a run is. With the weights and the moments, this is all of its state. */
typedef struct {
    int64_t steps;       /* done; it alone says where in the data the run is */
    int64_t updates;     /* made: Adam's clock */
    int64_t nonfinite;   /* steps in a row that made none */
    RunningMean rewards; /* of each step's mean reward, for the term bco_pair */
} Position;

/* What a checkpoint gives a job, besides its weights and its position. */
typedef struct {
    WeightSource moments[2];
    bool same_layout; /* then the automatic choices below stand, since others would round differently */
    int64_t recompute_layers;
    int packs_per_gather, expert_slices;
    bool one_expert_window;
    int64_t fast_versions[FAST_KINDS];
} Resumed;

/* Of preference training; see reference.h. */
typedef struct {
    WeightSource source;
    uint64_t fingerprint; /* of the model whose scores the job has */
    bool is_absent;       /* the scores are a checkpoint's, and the source is another model */
} Reference;

typedef struct {
    Options *options;
    World world;
    bool training;
    const char *folder; /* of `train`: leads to --output_dir wherever that is moved; path_shown() gives its name */
    int local_ranks, ranks_per_node; /* on this host; and as the exchanges are planned */
    const Backend *backend;
    Str why_cpu;   /* if --device auto found no GPU */
    Text findings; /* lines on what start-up has measured of the GPUs */
    ModelFiles files;
    uint64_t fingerprint;
    uint64_t base_sample; /* with --merge_lora: a hash by which the model's weights are known again */
    Tokenizer *tokenizer;

    Corpus corpus;
    int64_t total_steps;
    Position position;
    Resumed resumed;
    Reference reference;

    Settings settings;
    Memory memory;
    Plans plans;
    Span *step_spans, *update_spans; /* under --profile: the latest runs of those two plans */
} Job;

/* Compares the ranks' flags and builds, opens the device, and reads the config, the tokenizer and the weights' headers.
 * Close it also after a failure. */
bool job_open(Job *job, Options *options, World world, bool training, Error *err);
/* Indexes the data, counts the run's steps, and finds the reference if there is one. */
bool job_open_data(Job *job, Error *err);
/* Fits packs of that capacity to memory, compiles and compares the plans, and allocates. */
bool job_prepare(Job *job, Capacity capacity, Error *err);
/* Each rank reads its own share of the weights, and of the moments if the job resumes. */
void job_load(Job *job);
void job_load_weights(Job *job, WeightSource *source); /* of another model with the same parameters */
void job_close(Job *job);
