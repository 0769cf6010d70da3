/* The kernel cases, which hold any back end to the contract in kernels/kernels.h. */
#pragma once
#include "kernels/kernels.h"

/* Runs every case as one cmocka group and returns how many failed. LOCKSTEP_CASES=pattern, with * and ?, picks some. */
int run_kernel_cases(const Backend *backend);

/* Every kernel is launched twice and must give equal bits. The hook is called before pass 0 and before pass 1. */
void before_each_pass(void (*hook)(int pass));
