/* The language model's layers:
 *
 *     middle = x + attention(norm1(x))                  or DeltaNet in its place
 *     y = middle + feed_forward(norm2(middle))          a gated MLP, or a router, experts and perhaps a shared one
 *
 * With sandwich norms, each branch passes one more norm before it is added.
 * A layer is several stages in either direction, so that expert and sequence parallelism can put collectives between
 * them. */
#pragma once
#include "model/blocks/deltanet.h"
#include "model/blocks/exchange.h"
#include "model/blocks/rope.h"
#include "model/blocks/router.h"

typedef struct {
    bool has_deltanet, has_experts, has_shared_expert;
    bool has_backward;    /* it or something below it is trained */
    bool is_recomputed;   /* its saved arrays lie in scratch, and backward fills them again */
    bool keeps_attention; /* the attention kernel's output lasts until backward, even if the rest is recomputed */
    Reach reach;
    Norm norm1, norm2, attention_post_norm;
    Attention attention;
    DeltaNet deltanet;
    GatedMlp mlp; /* of a dense layer, or the shared expert */
    Router router;
    Experts experts;

    void *x, *y;                      /* (T, H) the residual stream. They are one array if there is no backward. */
    void *normed1, *middle, *normed2; /* (T, H) saved */
    void *attention_result;           /* (T, H) saved: the input of attention_post_norm, or with none, normed2 */
    void *d_normed;                   /* (T, H) scratch, which lasts through the layer's stages */
    float *d_choices;                 /* (T, top_k) likewise */
} DecoderLayer;

typedef struct {
    const TextConfig *config;
    DecoderLayer *layers;
    Exchange exchange;
    Rope rope[REACHES];   /* of those that its layers have */
    void *input, *output; /* (T, H) */
    void *d_residual;     /* (T, H) the gradient of the output, and after each layer's backward that of its input */
} Decoder;

Decoder decoder_declare(Parameters *parameters);
void decoder_declare_channels(Channel channels[MAX_CHANNELS], const Parameters *parameters, const ModelOptions *options,
                              bool training);
void decoder_lay_out(Decoder *decoder, const Parameters *parameters, const ModelOptions *options, Allocator saved,
                     Allocator scratch);
void decoder_upload_tables(const Pass *p, const Decoder *decoder);
void decoder_take_pack(const Pass *p, const Decoder *decoder); /* before its first layer */

/* A parameter in each of a layer's two buffers. */
static inline Param attention_param(const DecoderLayer *l) { return l->norm1.weight; }
static inline Param feed_forward_param(const DecoderLayer *l) {
    return l->has_experts ? l->experts.mlp.down.weight : l->mlp.down.weight;
}

/* Whether the layer's rows travel to the ranks that hold its experts. */
static inline bool is_exchanged(const DecoderLayer *l, const ModelOptions *o) {
    return l->has_experts && o->ep_size > 1;
}

static inline bool recomputes(const Decoder *d, int layer, const ModelOptions *o) {
    return !d->layers[layer].has_backward || layer < o->recompute_layers;
}

/* Of a layer's attention part, in either direction: this rank's rows, all rows of its heads, and its rows again. Under
 * sequence parallelism each is a stage. */
typedef enum { BEFORE_MIXER, IN_MIXER, AFTER_MIXER, MIXER_STEPS } MixerStep;

/* A layer's stages, in order. If it is exchanged, its feed-forward part is a stage for each slice of the rows.
 * The last step of attention also runs the router and the shared expert. */
void decoder_attention_forward(const Pass *p, const Decoder *decoder, int layer, MixerStep step);
void decoder_feed_forward(const Pass *p, const Decoder *decoder, int layer, int slice);
void decoder_combine(const Pass *p, const Decoder *decoder, int layer); /* only if it is exchanged */

void decoder_recompute(const Pass *p, const Decoder *decoder, int layer, MixerStep step);
void decoder_feed_forward_backward(const Pass *p, const Decoder *decoder, int layer, int slice);
void decoder_attention_backward(const Pass *p, const Decoder *decoder, int layer, MixerStep step);

/* After the last layer's forward: adds up the routers' loads, for the auxiliary loss. */
void decoder_sum_loads(const Pass *p, const Decoder *decoder);
