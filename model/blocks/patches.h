/* The tower's input: each patch of a tile, projected, after a class token if there is one, plus a tile's
 * positions. A tower that sees pictures whole has position_table.h for those. */
#pragma once
#include "model/blocks/ops.h"

typedef struct {
    const VisionConfig *config;
    TileShape tile;
    Param class_token, positions; /* (C) and (R, C); each may be none */
    Projection projection;

    /* Constant indices, for one chunk of tiles */
    int64_t chunk_tiles;
    int32_t *position_of;        /* (tiles * R) each row's place in its tile */
    int32_t *patch_rows;         /* (tiles * G²) */
    int32_t *class_rows, *zeros; /* (tiles) */

    /* Scratch, for one chunk */
    void *pixels;   /* (tiles * G², 3 * frames * patch²) normalised */
    void *embedded; /* (tiles * G², C), or its gradient */
} Patches;

Patches patches_declare(Parameters *parameters);
void patches_lay_out(Patches *patches, const ModelOptions *options, Allocator saved, Allocator scratch);
void patches_upload_tables(const Pass *p, const Patches *patches);

/* y and d_y are (tiles * R, C). */
void patches_forward(const Pass *p, const Patches *patches, void *y);
void patches_backward(const Pass *p, const Patches *patches, const void *d_y);
