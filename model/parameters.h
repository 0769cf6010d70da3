/* The one table of parameters. It lists each once, with its place in a buffer and its tensors on disk, and so drives
 * allocation, sharding, loading and saving. The blocks fill it in, through declare.h. */
#pragma once
#include "base/outline.h"
#include "model/config.h"
#include "model/files/safetensors.h"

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

enum { MAX_STACKED = 3 };

/* Linear modules with one input, such as q, k and v, stacked into one product. */
typedef struct {
    Param weight, bias; /* (out, in) and (out) */
    int64_t in, out;
    int64_t y_stride; /* between the rows of its output; 0 means `out` */
    bool transposed;  /* the weight is (in, out); it then has no bias and no adapter */
    Adapter adapters[MAX_STACKED];
    int n_adapters;
} Projection;

/* The values of a tensor that no file has. */
typedef struct {
    enum { INIT_NORMAL, INIT_CONSTANT, INIT_KAIMING_UNIFORM } kind;
    float constant;
} Init;

/* A peft adapter names a tensor by this prefix and its name in memory. LoRA's matrices are below the adapted module. */
#define PEFT_PREFIX "base_model.model."
#define PEFT_LORA_A "lora_A.weight"
#define PEFT_LORA_B "lora_B.weight"

typedef enum { TENSOR_OF_MODEL, TENSOR_LORA_A, TENSOR_LORA_B } TensorRole;

/* Rows that are stored as `groups` times: so many heads of q, one of k, and one of v. In a buffer all of q comes first,
 * then k, then v, as the kernels take them. */
typedef struct {
    int64_t groups, queries; /* both 0 if they are stored in that order too */
} HeadGroups;

/* A tensor on disk. It is `runs` equal runs of its buffer: one, or one for each fused expert or each grouped head. */
typedef struct {
    TensorRole role;
    char *name;          /* in the model's files; NULL for LoRA's own matrices */
    char *adapter_name;  /* in a peft adapter */
    const char *copy_of; /* if the model's files lack it, the name of their tensor that gives its first value */
    Shape shape;
    Shape stored_shape; /* in the model's files. It differs only for a position table that is resampled. */
    Param param;
    int64_t within, expert, runs; /* where it starts in that array, and in which expert's block */
    HeadGroups heads;
    Init init;
} Tensor;

/* The name of a tensor in a file: peft's if the file is, or belongs with, an adapter. */
static inline const char *tensor_name(const Tensor *t, bool in_adapter) {
    return in_adapter ? t->adapter_name : t->name;
}

/* What flags freeze or adapt as a whole. */
typedef enum { PART_TOWER, PART_CONNECTOR, PART_TEXT, PARTS } Part;

typedef struct {
    int64_t rank; /* 0: no LoRA */
    double scale;
} LoraSize;

/* Which projections get adapters. */
typedef struct {
    LoraSize size[PARTS];
    bool rank_stabilised; /* each scale is alpha over the root of the rank, and not over the rank */
    double dropout;
    char *const *targets; /* endings of module names, or "all-linear"; NULL for all but the experts */
    int n_targets;
    const TensorFiles *existing; /* or else: exactly those that this adapter has */
    char *const *saved;          /* peft's modules_to_save: these are trained whole, and get no adapter */
    int n_saved;
} Lora;

LoraSize lora_size(const Lora *lora, int64_t rank, double alpha);
double lora_alpha(const Lora *lora, LoraSize size);

typedef struct {
    bool memory_names;  /* transformers' names in memory, as a dumped state dict has them */
    bool unwrapped;     /* the tower is named without its wrapper */
    bool fused_experts; /* two tensors for all of a layer's experts */
    bool transposed;    /* and those are (experts, in, out) */
} Naming;

typedef struct {
    Naming naming;
    int64_t image_size;    /* the side of a tile */
    int64_t vision_layers; /* so many run */
    Lora lora;
    /* What is trained. A part that has adapters is otherwise frozen. */
    bool train_patches, train_connector, train_text, train_head, train_adapters;
    int64_t trained_vision_layers; /* from the top */
    bool decay_everything;
    bool disable_dropout; /* the adapters' rate is only saved with them */
    bool untie_head;      /* a tied model's head gets a weight of its own, as when peft saves it or the table */
} ParameterOptions;

/* What goes with each Buffer. */
typedef struct {
    Part part;
    char *module; /* its name in memory, for peft's modules_to_save; NULL if it holds adapters */
    int adapters; /* the buffer of its adapters, or -1 */
    bool is_adapters;
    Range tensors;
} BufferInfo;

typedef struct {
    const Config *config;
    ParameterOptions options;
    TileShape tile;
    Param position_table; /* if it is stretched over each picture */
    Param token_table;
    bool tied; /* it is the head too */

    Buffer *buffers;
    BufferInfo *info;
    ParamArray *arrays;
    Tensor *tensors;     /* in order of buffer */
    Projection *adapted; /* copies of those that have adapters */
    int n_buffers, n_arrays, n_tensors, n_adapted;
} Parameters;

/* An empty table. The config is borrowed. */
void parameters_begin(Parameters *parameters, const Config *config, const ParameterOptions *options);
/* After the last declaration: freezes the parts that have adapters, and gives each array its place. */
void parameters_finish(Parameters *parameters);
void parameters_free(Parameters *parameters);

int64_t parameters_count(const Parameters *parameters, bool trained_only);

static inline int buffer_of(const Parameters *p, Param param) { return p->arrays[param].buffer; }
static inline Part part_of(const Parameters *p, Param param) { return p->info[buffer_of(p, param)].part; }
static inline LoraSize lora_of(const Parameters *p, Param param) { return p->options.lora.size[part_of(p, param)]; }
static inline bool is_trained(const Parameters *p, Param param) { return p->buffers[buffer_of(p, param)].trained; }
static inline bool has_adapters(const Parameters *p) { return p->n_adapted > 0; }
static inline bool has_dropout(const Parameters *p) {
    return has_adapters(p) && p->options.train_adapters && p->options.lora.dropout > 0 && !p->options.disable_dropout;
}
/* Whether a word of modules_to_save names this module or tensor, by its name in memory, or a module above it. */
bool saves_module(const Parameters *parameters, const char *word, const char *name);
bool is_saved_module(const Parameters *parameters, const char *name); /* whether any word does */
bool part_has_adapters(const Parameters *parameters, Part part);
/* Whether the buffer that holds this array is trained, or its adapters are. */
bool has_gradient(const Parameters *parameters, Param param);
/* From one expert's block to the next, or 0. */
int64_t expert_stride(const Parameters *parameters, Param param);
const Tensor *tensor_of(const Parameters *parameters, Param param); /* for an array that is exactly one */
/* Where a run of a tensor lies in its buffer. */
Range tensor_run(const Parameters *parameters, const Tensor *tensor, int64_t run);
