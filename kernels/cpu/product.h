/* The three methods among which multiply() chooses. Each does what it does, for a depth above 0, and may leave
 * things in scratch. */
#pragma once
#include "kernels/cpu/cpu.h"

typedef void Multiply(Matrix c, Form form, Matrix a, Matrix b, float scale, bool accumulate);

Multiply blas_multiply;
Multiply packed_multiply; /* pays only with AVX-512 */
Multiply onednn_multiply; /* for factors in bf16. It needs AVX-512, and emulates the bf16 instructions that it lacks. */

void blas_open(void);
bool onednn_can_multiply(void);
bool onednn_has_bf16_instructions(void);
