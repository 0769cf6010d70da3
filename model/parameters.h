/* The one table of parameters. It lists each once, with its place in a buffer and its tensors on disk, and so drives
 * allocation, sharding, loading and saving. */
#pragma once
#include "base/outline.h"
#include "model/config.h"

/* An index into Parameters.arrays: one array as the kernels see it, such as q, k and v together. 0 is none. */
typedef int Param;

typedef struct {
    int buffer;
    int64_t offset, size; /* in an experts' buffer, within each expert's block */
    bool decays;
} ParamArray;

/* LoRA on some outputs of a projection: they gain scale * dropout(x) Aᵀ Bᵀ. */
typedef struct {
    Param a, b; /* (rank, in) and (out, rank) */
    int64_t first, out;
} Adapter;

typedef struct {
    Param weight, bias; /* (out, in) and (out) */
    int64_t in, out;
    Adapter adapters[3];
    int n_adapters;
    int64_t y_stride; /* between the rows of its output; 0 means `out` */
} Projection;

typedef struct {
    Param weight, bias; /* no bias: RMSNorm */
} NormParams;

typedef struct {
    Param class_token, positions;
    Projection patch;
} PatchParams;

typedef struct {
    NormParams norm1, q_norm, k_norm, norm2;
    Projection qkv, out, fc1, fc2;
    Param scale1, scale2;
} VisionLayerParams;

typedef struct {
    NormParams norm;
    Projection fc1, fc2;
} ProjectorParams;

typedef struct {
    NormParams norm1, q_norm, k_norm, norm2;
    Projection qkv, out, router; /* a dense layer has no router */
    Projection gate_up, down;    /* in a buffer of their own; with a router, one of each for every expert */
} DecoderParams;

typedef enum { FRESH_NORMAL, FRESH_ZERO, FRESH_ONE, FRESH_LAYER_SCALE, FRESH_UNIFORM } Fresh;

/* A tensor on disk. It is `runs` equal runs of its buffer, one expert's block apart: several only for fused experts. */
typedef struct {
    char *name;         /* in the model's files; NULL for LoRA's own matrices */
    char *adapter_name; /* in a peft adapter */
    Shape shape;
    Param param;
    int64_t within, expert, runs; /* where it starts in that array, and in which expert's block */
    Fresh fresh;
} Tensor;

typedef struct {
    int64_t rank; /* 0: no LoRA in this part */
    double scale;
} LoraPart;

/* Which projections get adapters. */
typedef struct {
    LoraPart vision, projector, text;
    double dropout;
    char *const *targets; /* endings of module names, or "all-linear" */
    int n_targets;
    const TensorFiles *existing; /* or else: exactly those that this adapter has */
} Lora;

typedef struct {
    bool memory_names;  /* transformers' names in memory, as a dumped state dict has them */
    bool fused_experts; /* two tensors for all of a layer's experts */
} Naming;

typedef struct {
    Naming naming;
    int64_t image_size;
    Lora lora;
    /* What is trained. A part that has adapters is otherwise frozen. */
    bool train_patches, train_projector, train_text, train_head, train_adapters, decay_everything;
    int64_t first_trained_vision_layer;
} ParameterOptions;

/* What goes with each Buffer. */
typedef struct {
    char *module; /* its name in memory, for peft's modules_to_save */
    int adapters; /* the buffer of its adapters, or -1 */
    bool is_adapters;
    LoraPart lora;
    Range tensors;
} BufferInfo;

typedef struct {
    Config config;
    ParameterOptions options;

    PatchParams patches;
    VisionLayerParams *vision;
    ProjectorParams projector;
    Param tokens;
    DecoderParams *layers;
    NormParams final_norm;
    Projection head; /* its weight is `tokens` if they are tied */

    Buffer *buffers;
    BufferInfo *info;
    ParamArray *arrays;
    Tensor *tensors;     /* in order of buffer */
    Projection *adapted; /* copies of those that have adapters */
    int n_buffers, n_arrays, n_tensors, n_adapted;
} Parameters;

/* The config is borrowed. */
void parameters_build(Parameters *parameters, const Config *config, const ParameterOptions *options);
void parameters_free(Parameters *parameters);

Naming naming_of(const TensorFiles *files);
int64_t parameters_count(const Parameters *parameters, bool trained_only);

static inline bool has_adapters(const Parameters *p) { return p->n_adapted > 0; }
static inline int buffer_of(const Parameters *p, Param param) { return p->arrays[param].buffer; }
/* From one expert's block to the next, or 0. */
int64_t expert_stride(const Parameters *parameters, Param param);
/* Where a run of a tensor lies in its buffer. */
Range tensor_run(const Parameters *parameters, const Tensor *tensor, int64_t run);
