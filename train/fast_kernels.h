/* Which of a GPU's fast kernels a job uses. The choice follows from the flags, the libraries' versions, the checkpoint
 * and the guard's comparisons, never from a timing, and all ranks make the same one. Every rank calls these together.
 */
#pragma once
#include "train/job.h"

extern const char *const FAST_FLAGS[FAST_KINDS]; /* without their dashes; checkpoints use the same words */

/* Sets settings.fast_versions for the kinds that may be tried, before memory is planned. */
void fast_kernels_find(Job *job);
/* Tries them on the shapes of job.memory, and keeps those that pass. Each kind gets a line in the findings. */
bool fast_kernels_try(Job *job, Error *err);
