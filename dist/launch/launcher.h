/* Finds out what started this process, starts this node's ranks if asked to, and joins the ranks into a job. */
#pragma once
#include "dist/wire.h"

/* torchrun's flags, which ms-swift takes as variables. One that is not given is 0, NULL, or for the node's rank -1. */
typedef struct {
    int64_t nproc_per_node, nnodes, node_rank;
    const char *master_addr;
    int64_t master_port;
} NodeFlags;

#define NO_NODE_FLAGS ((NodeFlags){.node_rank = -1})

/* Fills the first three, where they were not given, from the variables of the same names. */
bool node_flags_complete(NodeFlags *flags, Error *err);

/* True if launch() would start ranks. */
bool stands_for_a_node(const NodeFlags *flags);
/* Call this before any thread starts. If it starts ranks, it returns in each of them and never in their parent. Without
 * flags, the command needs no more than one process, and what a cluster sets for whole nodes means nothing to it. */
bool launch(const NodeFlags *flags, Error *err);
/* Removes what a launcher has set, so that a process which this one starts is a job of its own. */
void launch_forget(void);

typedef struct {
    World world; /* `ranks` is 0 if only MPI can tell */
    bool by_mpi;
    int ranks_per_node; /* if the launcher has numbered several nodes; else 0 */
    int local_rank;     /* LOCAL_RANK, or the place among the ranks that lockstep started; else -1 */
    /* Of the ranks whose output goes to one place: a node's, or all under mpirun and srun. */
    int place_in_log, ranks_in_log;
} Launch;

/* What launch() has found; one rank before that. */
Launch launched(void);
/* For a failure that every rank may meet before they have joined. The first in each log says it at once. The others
 * wait here, and most launchers end them meanwhile. */
void launch_await_turn(void);

/* Joins the other ranks, if there are any. Returns 0, or the status to exit with. Only the watchdog calls it. */
int world_start(World *world, double timeout, Error *err);
/* What it gave. Before that, and for one rank, there is no wire. */
World world_joined(void);
const Wire *world_wire(void);
