/* --profile: where a step's time goes. */
#pragma once
#include "kernels/kernels.h"

/* The same back end, with each kernel, copy and fill timed. It waits for the stream around each, so nothing overlaps
 * and the whole run is slower on a GPU. One back end can be wrapped at a time. */
const Backend *profile_wrap(const Backend *backend);
/* Time spent outside kernels. `what` must outlive the profile. */
void profile_add(const char *what, double seconds);
/* Only what happens between these two is counted. The first step also touches memory and compiles kernels, so a second
 * one replaces it. */
void profile_begin_step(void);
void profile_end_step(double seconds);
/* Writes a table of the mean step to standard output. */
void profile_print(void);
