/* A model as plain data: sizes, switches, the names of its tensors, and the formats of its input. A file in families/
 * fills it in from config.json, and the blocks compute what it describes without knowing whose it is. */
#pragma once
#include "base/input_format.h"
#include "base/json.h"

enum { MAX_LAYERS = 1024, MAX_TEMPLATES = 9, MAX_DEEPSTACK = 8 };

typedef enum {
    NORM_RMS,
    NORM_RMS_ZERO_CENTRED, /* multiplies by 1 + w */
    NORM_LAYER,
} NormKind;

typedef enum { GELU_ERF, GELU_TANH } GeluForm;

/* Names. Each is that of a module, below the module that holds it, unless it says "tensor". */

/* The module at the top of a part: in the released files, and in transformers' memory, which peft goes by. */
typedef struct {
    const char *disk, *memory;
} RootName;

typedef struct {
    const char *qkv; /* one module for all three, or NULL for these: */
    const char *q, *k, *v;
    const char *q_norm, *k_norm, *out;
    bool qkv_in_groups; /* `qkv` is stored by key head: its queries, the key and the value */
} AttentionNames;

typedef struct {
    const char *module; /* holds the rest */
    const char *qkv, *z, *b, *a, *norm, *out;
    const char *convolution, *a_log, *dt_bias; /* tensors */
} DeltaNetNames;

typedef struct {
    const char *fc1, *fc2;
} MlpNames;

typedef struct {
    const char *gate, *up, *down;
    const char *fused_gate_up, *fused_down; /* tensors that hold all of a layer's experts */
} GatedMlpNames;

typedef struct {
    const char *embedding, *layers, *final_norm;
    const char *norm1, *norm2, *mlp, *router, *experts, *shared_expert, *shared_gate; /* in a layer */
    struct {
        const char *after_attention, *before_mlp, *after_mlp;
    } sandwich; /* in place of norm2 */
    AttentionNames attention;
    DeltaNetNames deltanet;
    GatedMlpNames gated_mlp; /* in `mlp`, in `shared_expert`, or in each of `experts` */
    const char *ignored;     /* a shell pattern for stored tensors that are not parameters */
} DecoderNames;

typedef struct {
    const char *embeddings, *layers, *final_norm;
    const char *patches, *class_token, *positions; /* in `embeddings`; the last two are tensors */
    const char *position_table;                    /* in place of `positions` */
    const char *norm1, *norm2, *scale1, *scale2;   /* in a layer; the last two are tensors */
    AttentionNames attention;
    MlpNames mlp;
    const char *any_module; /* a regular expression for the tower's modules, as peft's rank_pattern takes it */
} TowerNames;

typedef struct {
    const char *norm, *linear;
    const char *matrix; /* in place of `linear`, a tensor of (in, out), which LoRA cannot adapt */
    MlpNames mlp;
} ConnectorNames;

/* Sizes and switches */

typedef enum {
    QK_NORM_NONE,
    QK_NORM_EACH_HEAD, /* only with RoPE, whose kernel does it */
    QK_NORM_ALL_HEADS, /* only without RoPE */
} QkNorm;

typedef struct {
    int64_t heads, kv_heads, head_dim;
    QkNorm qk_norm; /* of the queries and the keys */
    NormKind qk_norm_kind;
    double score_divisor; /* scores are divided by its square root; 0 stands for head_dim */
    int64_t rotary_dim;   /* the values at a head's start that RoPE turns; 0 stands for head_dim */
    bool qkv_bias, out_bias, rope, causal;
    bool gated; /* the queries' projection also gives a gate for the result; only with RoPE */
} AttentionConfig;

static inline int64_t rotary_dim_of(const AttentionConfig *a) { return a->rotary_dim ? a->rotary_dim : a->head_dim; }

typedef struct {
    int64_t key_heads, heads, head_dim; /* all 0 if no layer has it */
} DeltaNetConfig;

typedef enum {
    ROPE_PLAIN,
    ROPE_DYNAMIC, /* plain up to original_positions; lockstep refuses a longer sample */
    ROPE_LINEAR,  /* all frequencies are divided by `factor` */
    ROPE_LLAMA3,  /* low frequencies are divided by `factor`, high ones kept, and those between blended */
} RopeScaling;

typedef enum { AXIS_TIME, AXIS_Y, AXIS_X, AXES } Axis;

/* Which of a row's coordinates turns each pair of a head. */
typedef enum {
    ROPE_ONE_AXIS,
    ROPE_INTERLEAVED, /* M-RoPE: the axes take turns. Once y or x has had its `sections`, time takes its place. */
    ROPE_BY_HALVES,   /* y has the first half and x the second, each with the frequencies of half a head */
} RopeAxes;

typedef struct {
    double theta;
    RopeAxes axes;
    int64_t sections[AXES];
    double partial_factor; /* as the config gives the attention's rotary_dim; 0 if the family has none */
    RopeScaling scaling;
    double factor, low_freq_factor, high_freq_factor; /* the last two count periods in original_positions */
    int64_t original_positions;
} RopeConfig;

typedef struct {
    int64_t experts; /* 0 in a dense model */
    int64_t top_k, width;
    int64_t shared_width; /* of an expert that every row passes; 0 for none */
    int64_t layers;       /* that have experts */
    double aux_loss_coef; /* of the load-balancing loss; 0 unless the config turns it on */
    bool normalize_top_k;
    bool always_fused; /* transformers has only ever held them as two tensors, so they are no modules for LoRA */
    bool transposed;   /* those are released as (experts, in, out) */
} MoeConfig;

/* How far back a layer's attention sees. */
typedef enum { REACH_ALL, REACH_WINDOW, REACHES } Reach;

typedef struct {
    bool has_experts;
    bool has_deltanet; /* in place of attention */
    Reach reach;
} LayerConfig;

typedef struct {
    int64_t layers, width, mlp_width, vocabulary;
    int64_t max_positions; /* 0 if the config does not say */
    int64_t pad_token;     /* whose row of the table gets no gradient from being looked up; -1 for none */
    double epsilon, initializer_range;
    NormKind norm;
    bool sandwich_norms;   /* each branch has a norm after it too. Like gelu_gate, it is only for dense layers. */
    bool gelu_gate;        /* the MLP's gate is the tanh form of GELU, and not SiLU */
    bool scaled_embedding; /* a token's row is multiplied by the root of the width */
    bool tied;             /* the head is the token table */
    AttentionConfig attention;
    DeltaNetConfig deltanet;
    int64_t window;        /* the rows that a layer of REACH_WINDOW sees, its own included; 0 if there is none */
    bool two_way_pictures; /* a row of a picture also sees the rest of it */
    RopeConfig rope, window_rope;
    MoeConfig moe;
    LayerConfig layer[MAX_LAYERS];
    RootName root, head_root;
    const DecoderNames *names;
} TextConfig;

static inline Reach reaches_of(const TextConfig *text) { return text->window ? REACHES : REACH_WINDOW; } /* how many */

/* Whether so many sequence-parallel ranks can each take as many heads. */
static inline bool heads_divide(const TextConfig *text, int64_t ranks) {
    return text->attention.heads % ranks == 0 && text->deltanet.key_heads % ranks == 0;
}

/* The vision tower. */
typedef struct {
    int64_t layers; /* 0 in a language model */
    int64_t width, mlp_width, image_size, patch_size;
    int64_t frames;              /* along the time axis of the patches' convolution; 0 if it has none */
    int64_t position_table_side; /* if not 0, that table is stretched over a whole picture */
    double epsilon, initial_layer_scale;
    NormKind norm;
    GeluForm gelu;
    bool class_token, layer_scale, final_norm;
    bool batch_axis; /* the position table is stored as (1, rows, width) */
    AttentionConfig attention;
    RopeConfig rope;
    RootName root;
    const char
        *wrapper; /* NULL, or a module below the root that transformers 5 has dropped. Files may still have it. */
    const TowerNames *names;
} VisionConfig;

/* From the tower's output to rows of the text. */
typedef struct {
    int64_t shuffle;    /* the pixel shuffle joins squares of so many patches a side */
    bool pools;         /* a square is averaged, and not laid side by side */
    bool has_norm;      /* it comes first */
    bool norms_patches; /* it takes each patch of a square alone */
    NormKind norm;
    double epsilon;
    bool is_mlp;       /* two projections with biases and a GELU between; otherwise one projection with no bias */
    int64_t mlp_width; /* between those; 0 stands for the text's width */
    RootName root;
    const ConnectorNames *names;
} ConnectorConfig;

/* DeepStack: connector i reads the output of tower_layers[i], and adds to the pictures' rows after decoder layer i. */
typedef struct {
    int64_t count, tower_layers[MAX_DEEPSTACK];
    ConnectorConfig connector; /* its root is the list of them */
} DeepStackConfig;

/* What a model's folder shows of the template that it is served with. */
typedef struct {
    const char *name;  /* of the folder, or of the repository on the hub */
    const char *jinja; /* its own chat template, or NULL */
} TemplateClues;

typedef struct {
    const ChatFormat *chat; /* NULL if the user must choose */
    const char *why;        /* follows "because" */
    bool by_jinja;          /* the model's own chat template showed it, and so writes the same */
} TemplateChoice;

typedef struct Config {
    TextConfig text;
    VisionConfig vision;
    ConnectorConfig connector;
    DeepStackConfig deepstack;

    /* What --template and --conv_style can name, in order of preference; the rest are NULL. */
    const ChatFormat *templates[MAX_TEMPLATES];
    /* The default of --template. NULL leaves the choice to the tokens that the tokenizer has. */
    TemplateChoice (*choose_template)(const struct Config *config, TemplateClues clues);
    ImageFormat image;         /* less what follows from the flags */
    const char *own_flags;     /* of the flags that only some models take, this one's, with spaces between */
    json_t *image_flags;       /* how its files say that it sees pictures, as the values of flags */
    bool trains_by_flags;      /* training takes no default from image_flags, as in InternVL's own trainer */
    bool needs_tokenizer_json; /* its tokenizer_class is Qwen2's, but it splits text by another rule */
    const char *dtype;         /* of the weights, as the config has it: "bfloat16" */

    /* How a vision model is served */
    const char *model_class; /* transformers'; NULL if the model brings its own code */
    const char *image_tag;   /* stands for a picture in a prompt, until the processor or the server replaces it */
    const char *draft_head;  /* how the names of its tensors begin, or NULL. It never runs, and a save copies it. */

    const struct Family *family;
    json_t *files; /* the JSON files that were read, by name */
} Config;

/* A tile is a square of the picture. It passes the tower as one sequence, unless the picture is seen whole. */
typedef struct {
    int64_t side, bytes; /* of its pixels */
    int64_t grid;        /* G: patches along a side */
    int64_t first_patch; /* its row in the tower: 1 after a class token, and otherwise 0 */
    int64_t rows;        /* R: first_patch + G² */
    int64_t tokens;      /* that it becomes in the text */
} TileShape;

/* How many of the tower's layers run, when the connector reads this one. -1 is the last. */
static inline int64_t vision_layers_up_to(const Config *config, int64_t select_layer) {
    return select_layer < 0 ? config->vision.layers + 1 + select_layer : select_layer;
}

/* All zeros for a language model. */
static inline TileShape tile_shape(const Config *config, int64_t side) {
    if (!config->vision.layers) return (TileShape){0};
    int64_t grid = side / config->vision.patch_size, cells = grid / config->connector.shuffle;
    int64_t first_patch = config->vision.class_token ? 1 : 0;
    return (TileShape){.side = side,
                       .bytes = side * side * 3,
                       .grid = grid,
                       .first_patch = first_patch,
                       .rows = first_patch + grid * grid,
                       .tokens = cells * cells};
}
