#include "data/tiles.h"

#include <math.h>
#include <stdlib.h>

#include "base/number.h"

static bool by_edge(const DataOptions *options) { return options->image.tiling == TILING_BY_EDGE; }

bool check_tiling(const DataOptions *options, Error *err) {
    if (options->max_dynamic_patch > MAX_TILES_AN_IMAGE)
        return fail(err, "--max_dynamic_patch may be at most %d", MAX_TILES_AN_IMAGE);
    if (by_edge(options) && (options->image_longest_edge < 1 || options->image_longest_edge > MAX_LONGEST_EDGE))
        return fail(err, "--image_longest_edge is %ld; give from 1 to %d pixels", options->image_longest_edge,
                    MAX_LONGEST_EDGE);
    return true;
}

int64_t grid_limit(const DataOptions *options, int64_t max_dynamic_patch, int64_t pictures) {
    if (is_seen_whole(options)) return options->image_max_token_num;
    if (!by_edge(options)) return max64(1, max_dynamic_patch / pictures);
    return options->do_image_splitting ? ceil_div(options->image_longest_edge, options->force_image_size) : 1;
}

Str grid_limit_flag(const DataOptions *options, int64_t limit, int64_t pictures) {
    if (is_seen_whole(options)) return strf("--image_max_token_num %ld", limit);
    if (!by_edge(options)) return strf("--max_dynamic_patch %ld", limit * pictures);
    if (limit == 1) return strf("--do_image_splitting False");
    return strf("--image_longest_edge %ld", limit * options->force_image_size);
}

/* The size after --max_pixels. */
static Size shrunk(const DataOptions *options, Size size) {
    if (options->max_pixels <= 0 || size.width * size.height <= options->max_pixels) return size;
    double aspect = (double)size.width / size.height, height = sqrt(options->max_pixels / aspect);
    return (Size){max64(1, height * aspect), max64(1, height)};
}

bool check_picture_size(const DataOptions *options, Size size, Error *err) {
    Size seen = shrunk(options, size);
    int64_t side = max64(size.width, size.height);
    if (is_seen_whole(options) && max64(seen.width, seen.height) > MAX_ASPECT * min64(seen.width, seen.height))
        return fail(err, "it is %ld x %ld pixels, and this model takes sides in a ratio of at most %d; crop or pad it",
                    seen.width, seen.height, MAX_ASPECT);
    return !options->pad2square || side * side <= MAX_IMAGE_PIXELS ||
           fail(err, "--pad2square would take it over the limit of %d pixels", MAX_IMAGE_PIXELS);
}

/* The nearest shape wins. On a tie the larger grid does, if the picture would fill half of it. */
static Size grid_by_aspect(const DataOptions *options, Size size, int64_t most_tiles) {
    Size best = {1, 1};
    if (!options->dynamic_image_size) return best;
    double least = INFINITY, aspect = (double)size.width / size.height;
    int64_t tile_pixels = options->force_image_size * options->force_image_size;
    for (int64_t count = max64(1, options->min_dynamic_patch); count <= most_tiles; count++)
        for (int64_t columns = 1; columns <= count; columns++) {
            int64_t rows = count / columns;
            if (rows * columns != count) continue;
            double distance = fabs(aspect - (double)columns / rows);
            bool fills_half = 2 * size.width * size.height > tile_pixels * count;
            if (distance < least || (distance == least && fills_half)) {
                least = distance;
                best = (Size){columns, rows};
            }
        }
    return best;
}

/* Scaled, up or down, so that the long side is `edge`. The other is rounded down, and then up to a multiple. The order
 * of the arithmetic is that of transformers, and matters. */
static Size with_long_side(Size size, int64_t edge, int64_t multiple) {
    double aspect = (double)size.width / size.height;
    if (size.width >= size.height) return (Size){edge, max64(1, round_up(edge / aspect, multiple))};
    return (Size){max64(1, round_up(edge * aspect, multiple)), edge};
}

/* The size that a picture is first scaled to under TILING_BY_EDGE. A lowered limit acts as its flag would. */
static Size scaled_to_edge(const DataOptions *options, Size size, int64_t limit) {
    int64_t edge = options->image_longest_edge;
    if (limit > 1) edge = min64(edge, limit * options->force_image_size);
    return with_long_side(size, edge, 2);
}

static Size grid_by_edge(const DataOptions *options, Size size, int64_t limit) {
    if (limit == 1) return (Size){1, 1};
    int64_t side = options->force_image_size;
    size = scaled_to_edge(options, size, limit);
    size = with_long_side(size, round_up(max64(size.width, size.height), side), side);
    return (Size){ceil_div(size.width, side), ceil_div(size.height, side)};
}

/* Qwen's smart_resize. The order of the arithmetic matters here too, and halves round to even. */
static Size grid_of_whole(const DataOptions *options, Size size, int64_t most_tiles) {
    double side = (double)options->force_image_size, width = (double)size.width, height = (double)size.height;
    Size grid = {max64(1, nearbyint(width / side)), max64(1, nearbyint(height / side))};
    if (grid.width * grid.height > most_tiles) {
        double excess = sqrt(width * height / (most_tiles * side * side));
        return (Size){max64(1, floor(width / excess / side)), max64(1, floor(height / excess / side))};
    }
    if (grid.width * grid.height >= options->image_min_token_num) return grid;
    double lack = sqrt(options->image_min_token_num * side * side / (width * height));
    return (Size){ceil(width * lack / side), ceil(height * lack / side)};
}

Size choose_grid(const DataOptions *options, Size size, int64_t limit) {
    if (is_seen_whole(options)) return grid_of_whole(options, shrunk(options, size), limit);
    if (by_edge(options)) return grid_by_edge(options, shrunk(options, size), limit);
    return grid_by_aspect(options, shrunk(options, size), limit);
}

int64_t count_tiles(const DataOptions *options, Size grid) {
    int64_t count = grid.width * grid.height;
    bool has_thumbnail = count > 1 && (by_edge(options) || options->use_thumbnail);
    return has_thumbnail ? count + 1 : count;
}

/* A picture on its way to tiles. Each step replaces it, and only the caller's original is not freed. */
typedef struct {
    Image image;
    bool owned;
} Working;

static void replace(Working *w, Image next) {
    if (w->owned) free(w->image.pixels);
    *w = (Working){.image = next, .owned = true};
}

static void resize(Working *w, Filter filter, Size size) {
    if (size.width == w->image.size.width && size.height == w->image.size.height) return;
    Image resized = image_create(size, 3);
    image_resize(&w->image, filter, size, size, resized.pixels);
    replace(w, resized);
}

/* Centres it on a square of the mean colour. */
static void pad(Working *w, const float mean[3]) {
    Size size = w->image.size;
    if (size.width == size.height) return;
    int64_t side = max64(size.width, size.height), left = (side - size.width) / 2, top = (side - size.height) / 2;
    Image square = image_create((Size){side, side}, 3);
    for (int64_t i = 0; i < 3 * side * side; i++) square.pixels[i] = (uint8_t)(255 * mean[i % 3]);
    for (int64_t y = 0; y < size.height; y++)
        memcpy(square.pixels + 3 * ((top + y) * side + left), w->image.pixels + 3 * y * size.width, 3 * size.width);
    replace(w, square);
}

void cut_tiles(const DataOptions *options, const Image *image, Size grid, bool pad_to_square, uint8_t *out) {
    Filter filter = options->image.filter;
    Size tile = {options->force_image_size, options->force_image_size};
    Size whole = {grid.width * tile.width, grid.height * tile.height};
    Working w = {.image = *image};
    resize(&w, FILTER_BILINEAR, shrunk(options, image->size));
    if (by_edge(options)) {
        resize(&w, filter, scaled_to_edge(options, w.image.size, max64(grid.width, grid.height)));
        resize(&w, filter, whole); /* so the thumbnail is made from the stretched picture */
    } else if (pad_to_square) {
        pad(&w, options->image.mean);
    }
    image_resize(&w.image, filter, whole, tile, out);
    int64_t count = grid.width * grid.height;
    if (count_tiles(options, grid) > count)
        image_resize(&w.image, filter, tile, tile, out + count * tile_bytes(options));
    if (w.owned) free(w.image.pixels);
}
