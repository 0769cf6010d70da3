/* The vision transformer's layers, and its final norm if it has one. A tile is R rows, and each view is a sequence.
 *
 *     middle = x + drop_path(scale1 ⊙ attention(norm1(x)))
 *     y = middle + drop_path(scale2 ⊙ mlp(norm2(middle)))          the scales as the config asks */
#pragma once
#include "model/blocks/attention.h"
#include "model/blocks/mlp.h"
#include "model/blocks/rope.h"

typedef struct {
    bool has_backward;  /* it or something below it is trained */
    bool is_recomputed; /* its saved arrays lie in scratch and hold one chunk, and backward fills them again */
    Norm norm1, norm2;
    Attention attention;
    Mlp mlp;
    Param scale1, scale2;

    void *x, *y; /* (tiles * R, C) the residual stream. They are one array if there is no backward. */
    void *normed1, *branch1, *middle, *normed2, *branch2; /* (rows, C) saved */
    void *d_branch, *d_normed;                            /* (a chunk's rows, C) scratch */
    /* (tiles * R, C) a copy of y, if DeepStack reads this layer. That connector's backward replaces it by its gradient.
     */
    void *tap;
} TowerLayer;

typedef struct {
    const VisionConfig *config;
    TileShape tile;
    TowerLayer *layers;
    int64_t n_layers;  /* that run; the connector may read a lower layer than the last */
    bool has_backward; /* it or the patch embedding is trained */
    Norm final_norm;

    Rope rope;              /* if the config asks */
    void *input, *unnormed; /* (tiles * R, C) before the first layer, and after the last */
    /* The tower's output. The connector's backward replaces it by its gradient, and then each backward here turns that
     * into the gradient of its own input. */
    void *features;
} Tower;

Tower tower_declare(Parameters *parameters);
void tower_lay_out(Tower *tower, const DeepStackConfig *deepstack, const ModelOptions *options, Allocator saved,
                   Allocator scratch);
void tower_upload_tables(const Pass *p, const Tower *tower);

/* Before a pack's first layer. One with kept_tiles gets those tiles' features from the pack before. */
void tower_take_pack(const Pass *p, const Tower *tower);
void tower_layer_forward(const Pass *p, const Tower *tower, int layer);
void tower_layer_backward(const Pass *p, const Tower *tower, int layer);
void tower_norm_forward(const Pass *p, const Tower *tower);
void tower_norm_backward(const Pass *p, const Tower *tower);
