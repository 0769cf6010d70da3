/* A job's memory: the one function that lays it out, and the choices that make it fit. */
#pragma once
#include "dist/engine.h"
#include "model/model.h"
#include "train/model_files.h"

/* Everything that decides a job's plan and memory, besides its parameters. */
typedef struct {
    ModelOptions model;
    PlanOptions plan;
    int64_t fast_versions[FAST_KINDS]; /* of each kind's library, or 0 for the portable kernel */
    bool wants_workspace;              /* memory_fit may set model.cudnn_workspace */
    bool may_widen_window;             /* memory_fit may set model.one_expert_window */
    bool reserve_takes_room;           /* on a GPU, unless --memory_limit is given */
} Settings;

/* With the automatic choices still open. */
Settings settings_from(const Options *options, Capacity capacity, World world, bool on_gpu, bool training);

typedef struct {
    Model *model;
    Engine *engine;
    Arena device, pinned; /* the second is in pieces */
} Memory;

/* Lays the job out in arenas that only measure. */
Memory memory_measure(const Network *network, const Settings *settings, int rank);
/* Makes the arrays real, once each of the pieces has its block. */
void memory_lay_out(Memory *memory, void *device_block);
void memory_free(Memory *memory);
/* What counts against the limit: a GPU's own memory, or on the CPU all of it. */
int64_t memory_bytes(const Memory *memory, const Settings *settings);
/* The same of a job that has not been laid out. */
int64_t memory_needed(const Network *network, const Settings *settings);

enum { CUDA_RESERVED_BYTES = 1 << 30 }; /* its context, and lockstep's and cuBLASLt's kernels */

/* What CUDA, cuBLASLt and NCCL take of a GPU besides, by a formula. On the CPU it is 0. */
int64_t memory_reserved(const Memory *memory, const Settings *settings);

/* What a rank may use: --memory_limit, or else most of the total. It never depends on what is free, so that the choices
 * below repeat. */
int64_t memory_room(const Options *options, int64_t total_bytes, bool on_gpu, int local_ranks);
/* What that leaves for memory_bytes. The reserve differs from one layout of the ranks to another. */
int64_t memory_limit(const Network *network, const Settings *settings, int64_t room);
/* Settles the packs per gather and what to recompute, where they are open. False if the job cannot fit. */
bool memory_fit(const Network *network, Settings *settings, int64_t room);
int64_t most_recomputed_layers(const Network *network);
