/* The arithmetic of a forward pass, for balancing packs among ranks and for reporting speed. */
#pragma once
#include "model/config.h"

/* In FLOPs: of a row of text, of a pair of rows that attend, the same two of tiles, and of a label. */
typedef struct {
    double row, pair, tile, tile_pair, label;
    double near_pair; /* what a pair costs besides, if it lies within the sliding window */
} Costs;

Costs model_costs(const Config *config, int64_t image_size, int64_t vision_layers);
