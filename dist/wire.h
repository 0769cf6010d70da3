/* Messages between two ranks: all that lockstep asks of MPI. transport_mpi.c fills this in, and in a build without MPI
 * transport_single.c does. A job of one rank calls none of it. */
#pragma once
#include "dist/transport.h"

extern const bool WIRE_HAS_MPI;

bool wire_start(World *world, Error *err);
void wire_stop(void);        /* every rank calls it, once the side channel's thread has ended */
void wire_abort(int status); /* asks the launcher to end every rank */

typedef struct {
    bool outgoing;
    int peer;
    char *bytes;
    int64_t size;
} Message;

enum { MOST_MESSAGES = 64, MOST_TAGS = 32767, MOST_POSTED_BYTES = 4000 };

/* Moves all the messages at once, and ticks as they advance. Those between two ranks pair up by tag, then in order. */
bool wire_move(const Message *messages, int count, int tag, Error *err);

/* The watchdog's side channel, for one thread. Neither call waits for the peer; a failure only loses a message. */
void wire_post(int peer, const void *bytes, int size);
bool wire_poll(void *bytes, int capacity);
