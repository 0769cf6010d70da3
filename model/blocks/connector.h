/* From the tower's features to rows of the text. The pixel shuffle joins each square of patches into one cell, or
 * pooling averages it; then come a norm if the config asks, and an MLP or one projection. The results replace the image
 * tokens' embeddings, or in DeepStack are added to their rows. It is a small part of the work, so nothing is saved and
 * backward computes it again. */
#pragma once
#include "model/blocks/mlp.h"
#include "model/blocks/norm.h"

typedef struct {
    const ConnectorConfig *config;
    TileShape tile;
    int64_t vision_width, text_width; /* C and H */
    WriteMode mode;                   /* of the text's rows */
    bool has_backward;                /* it or the tower is trained */
    Norm norm;
    Mlp mlp;
    Projection linear; /* in place of the MLP */

    /* For one chunk of tiles */
    int64_t chunk_tiles;
    int32_t *shuffled_rows; /* (tiles * G²) constant: the rows of the features, cell by cell */
    int32_t *cell_of;       /* likewise the cell of each, and its share of that. NULL unless it pools. */
    float *shares;
    void *cells, *normed, *d_cells; /* (tokens, shuffle² C, or C) scratch; with no norm, `normed` is `cells` */
    void *out;                      /* (tokens, H) scratch: the result, or its gradient */
} Connector;

Connector connector_declare(Parameters *parameters);
Connector deepstack_declare(Parameters *parameters, int index);
void connector_lay_out(Connector *connector, const ModelOptions *options, Allocator saved, Allocator scratch);
void connector_upload_tables(const Pass *p, const Connector *connector);

/* A parameter in its buffer. */
static inline Param connector_param(const Connector *c) {
    return c->config->is_mlp ? c->mlp.fc1.weight : c->linear.weight;
}

/* `features` is (tiles * R, C), and backward replaces it by its gradient. `text` and `d_text` are (T, H). */
void connector_forward(const Pass *p, const Connector *connector, void *text, const void *features);
void connector_backward(const Pass *p, const Connector *connector, void *features, const void *d_text);
