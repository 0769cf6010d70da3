/* The first and the last rank are the hubs, and every rank trades its status with those two, a few times a second.
 * There are two so that one is left when the other is the rank at fault. */
#pragma once
#include "dist/transport.h"

static inline bool is_hub(int rank, int ranks) { return rank == 0 || rank == ranks - 1; }

/* Makes the table of statuses, once the ranks have joined. */
void heartbeat_prepare(World world);
/* Where a rank's status is in that table. */
int heartbeat_index(int rank);
double heartbeat_period_seconds(void);
/* It may call MPI, and so hang with it. It ends when this rank leaves the job. */
void *heartbeat_thread(void *unused);
