/* The wire of a build without MPI. It never starts, so nothing else here is reached. */
#include <stdlib.h>

#include "dist/wire.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"

const bool WIRE_HAS_MPI = false;

bool wire_start(World *world, Error *err) {
    return fail(err, "this lockstep was built with MPI=0, so each process would train alone; start one process, or "
                     "run `make clean && make` for a build with MPI");
}

void wire_stop(void) { abort(); }
void wire_abort(int status) { abort(); }
bool wire_move(const Message *messages, int count, int tag, Error *err) { abort(); }
void wire_post(int peer, const void *bytes, int size) { abort(); }
bool wire_poll(void *bytes, int capacity) { abort(); }
