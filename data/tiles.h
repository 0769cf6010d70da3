/* A picture is stretched over a grid of square tiles, and a thumbnail of the whole may follow. Sizes come from the
 * picture's size alone, so a sample's length is known from headers. */
#pragma once
#include "data/data.h"
#include "data/image/image.h"

enum { MAX_TILES_AN_IMAGE = 1024, MAX_LONGEST_EDGE = 4096, MAX_ASPECT = 200 };

static inline int64_t tile_bytes(const DataOptions *options) {
    return 3 * options->force_image_size * options->force_image_size;
}

static inline bool is_seen_whole(const DataOptions *options) { return options->image.tiling == TILING_WHOLE; }

bool check_tiling(const DataOptions *options, Error *err);
bool check_picture_size(const DataOptions *options, Size size, Error *err); /* the tiling can take it */

/* A limit on a grid is the most tiles along a side under TILING_BY_EDGE, and otherwise the most tiles in it.
 * These give the limit that the flags set for each of a record's pictures, and the flag that would set another. */
int64_t grid_limit(const DataOptions *options, int64_t max_dynamic_patch, int64_t pictures);
Str grid_limit_flag(const DataOptions *options, int64_t limit, int64_t pictures);

/* Columns and rows, for a picture of this size. */
Size choose_grid(const DataOptions *options, Size size, int64_t limit);
int64_t count_tiles(const DataOptions *options, Size grid); /* with the thumbnail */
/* `out` is (count_tiles, size, size, 3). */
void cut_tiles(const DataOptions *options, const Image *image, Size grid, bool pad_to_square, uint8_t *out);
