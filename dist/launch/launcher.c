#include "dist/launch/launcher.h"

#include <unistd.h>

#include "base/progress.h"
#include "dist/launch/environment.h"
#include "dist/launch/spawn.h"

static Environment found = {.launch = {.world = {0, 1}, .local_rank = -1}};
static World joined = {0, 1};
static const Wire *wire;

static bool start_ranks(Error *err) {
    Rendezvous *at = &found.rendezvous;
    if (at->is_private && !rendezvous_prepare(at, err)) return false;
    int local_rank = spawn_ranks(found.ranks_to_start, found.launch.world.rank, at->listener);
    found.launch.world.rank += local_rank;
    found.launch.local_rank = local_rank;
    found.launch.place_in_log = local_rank;
    if (local_rank > 0) close(at->listener);
    return true;
}

bool stands_for_a_node(const NodeFlags *flags) {
    Environment environment;
    return environment_read(&environment, flags, &(Error){""}) && environment.ranks_to_start > 0;
}

bool launch(const NodeFlags *flags, Error *err) {
    if (environment_read(&found, flags, err) && (found.ranks_to_start == 0 || start_ranks(err))) return true;
    launch_await_turn();
    return false;
}

Launch launched(void) { return found.launch; }

void launch_await_turn(void) {
    if (launched().place_in_log > 0) sleep_seconds(launched().place_in_log == 1 ? 2 : 3.5);
}

static int join_by_mpi(Error *err) {
    int ranks = launched().world.ranks;
    wire = HAS_MPI ? mpi_wire_start(&joined, err) : NULL;
    if (!wire) return EXIT_BAD_INPUT;
    if (ranks <= 1 || joined.ranks > 1) return 0;
    error_set(err,
              "%s started %d processes that MPI cannot join into one job, so each would train alone; use the "
              "mpirun of the MPI that lockstep was built with, or `srun --mpi=none`",
              found.launcher, ranks);
    return EXIT_BAD_INPUT;
}

static int join_by_tcp(double timeout, Error *err) {
    Sockets *to_rank;
    found.rendezvous.world = launched().world;
    found.rendezvous.ranks_per_node = launched().ranks_per_node;
    found.rendezvous.speaks = launched().place_in_log == 0;
    int status = rendezvous_join(&found.rendezvous, timeout, &to_rank, err);
    if (status != 0) return status;
    joined = launched().world;
    wire = tcp_wire_start(to_rank, joined.ranks);
    return 0;
}

int world_start(World *world, double timeout, Error *err) {
    int status = 0;
    if (launched().world.ranks != 1) status = launched().by_mpi ? join_by_mpi(err) : join_by_tcp(timeout, err);
    *world = joined;
    return status;
}

World world_joined(void) { return joined; }
const Wire *world_wire(void) { return wire; }
