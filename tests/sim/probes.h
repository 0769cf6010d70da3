/* Small kernels that test the simulator itself. Each call runs at once. */
#pragma once
#include <stdbool.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Whether the product's fp32 mma, which the simulator replaces, equals its replacement on small integers. */
bool fp32_mma_matches_its_twin(void);
/* What one thread sees in the target of a copy of the number 1: when it is new, before the wait, and after it. */
void watch_a_copy(float seen[3]);
void load_quarters_with_no_permutation(void);

/* The simulator must refuse each of these. */
void shuffle_in_one_branch(void);
void barrier_in_one_warp(void);
void copy_from_a_misaligned_address(void);
void load_quarters_past_shared_memory(void);

#ifdef __cplusplus
}
#endif
