/* Messages between two ranks: all that lockstep asks of MPI, or of its own sockets. A job of one rank uses none. */
#pragma once
#include "dist/transport.h"

typedef struct {
    bool outgoing;
    int peer;
    char *bytes;
    int64_t size;
} Message;

enum { MOST_MESSAGES = 64, MOST_TAGS = 32767, MOST_POSTED_BYTES = 4000 };

typedef struct {
    /* Moves all the messages at once, and ticks as they advance. Those between two ranks pair up in order, and wait for
     * ever if their tags differ. */
    bool (*move)(const Message *messages, int count, int tag, Error *err);
    /* The watchdog's side channel, for one thread. Neither call waits for the peer; a failure only loses a message. */
    void (*post)(int peer, const void *bytes, int size);
    bool (*poll)(void *bytes, int capacity);
    void (*stop)(void);        /* every rank calls it, once the side channel's thread has ended */
    void (*abort)(int status); /* has the launcher end every rank; NULL where the ranks see to that themselves */
} Wire;

#ifndef HAS_MPI
#define HAS_MPI 1 /* 0 leaves the next function out of the build */
#endif

const Wire *mpi_wire_start(World *world, Error *err);

/* The sockets that lead to one other rank. */
typedef struct {
    int data, side;
} Sockets;

/* Takes over an array with an entry for each rank. This rank's own holds -1. */
const Wire *tcp_wire_start(Sockets *to_rank, int ranks);
