/* The three methods among which multiply() chooses. Each has its contract, and may leave things in scratch. */
#pragma once
#include "kernels/cpu/cpu.h"

typedef void Multiply(Matrix c, Form form, Matrix a, Matrix b, float scale, bool accumulate);

Multiply blas_multiply;
Multiply packed_multiply; /* pays only with AVX-512 */
Multiply onednn_multiply; /* for factors in bf16. It needs AVX-512, and emulates the bf16 instructions that it lacks. */

bool onednn_can_multiply(void);
