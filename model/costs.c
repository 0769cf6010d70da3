/* The helpers count multiply-adds. */
#include "model/costs.h"

#include "base/number.h"

static int64_t attention_per_row(const AttentionConfig *a, int64_t width) {
    return width * ((a->gated ? 3 : 2) * a->heads + 2 * a->kv_heads) * a->head_dim;
}

static int64_t attention_per_pair(const AttentionConfig *a) { return 2 * a->heads * a->head_dim; }

/* The rule reads a head's state twice and writes it once. What its chunks add to that is not counted. */
static int64_t deltanet_per_row(const DeltaNetConfig *d, int64_t width) {
    int64_t projected = (2 * d->key_heads + 3 * d->heads) * d->head_dim + 2 * d->heads;
    return width * projected + 3 * d->heads * d->head_dim * d->head_dim;
}

static int64_t decoder_per_row(const TextConfig *t) {
    int64_t dense = t->width * 3 * t->mlp_width;
    int64_t routed = t->width * (t->moe.experts + 3 * (t->moe.top_k * t->moe.width + t->moe.shared_width)), sum = 0;
    for (const LayerConfig *l = t->layer; l < t->layer + t->layers; l++) {
        sum += l->has_deltanet ? deltanet_per_row(&t->deltanet, t->width) : attention_per_row(&t->attention, t->width);
        sum += l->has_experts ? routed : dense;
    }
    return sum;
}

static int64_t connector_per_token(const Config *config) {
    const ConnectorConfig *c = &config->connector;
    int64_t cell = (c->pools ? 1 : c->shuffle * c->shuffle) * config->vision.width, H = config->text.width;
    return c->is_mlp ? (cell + H) * (c->mlp_width ? c->mlp_width : H) : cell * H;
}

static int64_t vision_per_tile(const Config *config, TileShape tile, int64_t layers) {
    const VisionConfig *v = &config->vision;
    int64_t patches = 3 * max64(v->frames, 1) * tile.side * tile.side * v->width;
    int64_t layer = tile.rows * (attention_per_row(&v->attention, v->width) + 2 * v->width * v->mlp_width);
    return patches + layers * layer + (1 + config->deepstack.count) * tile.tokens * connector_per_token(config);
}

Costs model_costs(const Config *config, int64_t image_size, int64_t vision_layers) {
    const TextConfig *t = &config->text;
    TileShape tile = tile_shape(config, image_size);
    int64_t layers[REACHES] = {0}, tower_pair = vision_layers * attention_per_pair(&config->vision.attention);
    for (int64_t i = 0; i < t->layers; i++) layers[t->layer[i].reach] += !t->layer[i].has_deltanet;
    return (Costs){.row = 2.0 * (double)decoder_per_row(t),
                   .pair = 2.0 * (double)(layers[REACH_ALL] * attention_per_pair(&t->attention)),
                   .near_pair = 2.0 * (double)(layers[REACH_WINDOW] * attention_per_pair(&t->attention)),
                   .tile = 2.0 * (double)vision_per_tile(config, tile, vision_layers),
                   .tile_pair = 2.0 * (double)(tile.rows * tile.rows * tower_pair),
                   .label = 2.0 * (double)(t->width * t->vocabulary)};
}
