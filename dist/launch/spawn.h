/* Starts a node's ranks as children of this process, before it has a thread or a device. */
#pragma once
#include "base/error.h"

/* Returns only in the children, each with its place among them. The parent passes signals on, ends the rest when one
 * has failed, and exits with the status of that one. It first closes `lent`, a descriptor for the children, or -1. */
int spawn_ranks(int count, int first_rank, int lent);
/* In such a child, has the parent kill all of them now and exit with 3. In any other process it does nothing. */
void spawn_abort(void);
