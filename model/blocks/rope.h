/* RoPE's angles. The kernel only reads a table of them, so a kind of scaling is another way to fill it.
 *
 * Where a row has several coordinates, each pair of a head follows one. There is then a table for each axis, which is
 * zero at the other axes' pairs, and a row's angles are the sum of its entries. They are added up once for a pack. */
#pragma once
#include "model/blocks/ops.h"

typedef struct {
    const RopeConfig *config;
    int64_t width, positions; /* the values of a head that turn; how many positions each table has */
    float *tables;            /* (1 or AXES, positions, 2, width / 2) cosines, and then sines */
    float *of_rows;           /* (rows, 2, width / 2) those sums; NULL if there is one axis */
} Rope;

Rope rope_lay_out(const RopeConfig *config, int64_t width, int64_t positions, int64_t rows, Allocator saved);
void rope_upload_table(const Pass *p, const Rope *rope);
void rope_take_pack(const Pass *p, const Rope *rope, Coordinates coordinates, int64_t rows); /* fills of_rows, if any */
