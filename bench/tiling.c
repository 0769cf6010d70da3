/* For bench/data.py: reads, decodes and tiles the pictures named, as training does, and prints the tiles and the CPU
 * seconds. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "base/memory.h"
#include "data/tiles.h"

enum { MOST_TILES = 12 };

static const DataOptions OPTIONS = {.force_image_size = 448, .dynamic_image_size = true, .use_thumbnail = true};

static bool tile(void *count, const Image *image) {
    Size grid = choose_grid(&OPTIONS, image->size, MOST_TILES);
    uint8_t *tiles = NEW(uint8_t, count_tiles(&OPTIONS, grid) * tile_bytes(&OPTIONS));
    cut_tiles(&OPTIONS, image, grid, false, tiles);
    *(long long *)count += count_tiles(&OPTIONS, grid);
    free(tiles);
    return false;
}

int main(int argc, char **argv) {
    long long tiles = 0;
    clock_t start = clock();
    for (int i = 1; i < argc; i++) {
        Text bytes = {0};
        Error err;
        bool ok =
            file_read_all(argv[i], MAX_IMAGE_BYTES, &bytes, &err) && image_decode(&bytes, false, tile, &tiles, &err);
        free(bytes.data);
        if (!ok) return error_report(&err, EXIT_BAD_INPUT);
    }
    printf("%lld %f\n", tiles, (double)(clock() - start) / CLOCKS_PER_SEC);
    return 0;
}
