/* Learnt positions for pictures of any shape. A square table is stretched over each picture, and every patch gains the
 * bilinear mean of the four entries around it. */
#pragma once
#include "model/blocks/ops.h"

/* The table is (side², C), and has a buffer of its own. */
Param position_table_declare(Parameters *parameters);

/* y and d_y are (tiles * R, C). Forward adds to y. */
void position_table_forward(const Pass *p, Param table, void *y);
void position_table_backward(const Pass *p, Param table, const void *d_y);
