/* How ranks find each other without MPI. Rank 0 keeps a register at an address that all know. Every rank signs it, rank
 * 0 too, and gets back where the others listen, or why the job cannot start. Then each calls the ranks below it. */
#pragma once
#include "base/text.h"
#include "dist/wire.h"

typedef struct {
    World world;
    int ranks_per_node;     /* as in Launch */
    const char *counted_by; /* the variable that gave the number of ranks, if a launcher started them */
    Str address;            /* of the register, with the port */
    int port;
    int listener;               /* the register's, if it is open already; else -1 */
    const char *listen_address; /* NULL: all of this host's */
    Str job_name;
    const char *secret;
    bool speaks;     /* this rank is the first in its log */
    bool is_private; /* one process starts all of the ranks, so the user need give neither a port nor a secret */
} Rendezvous;

/* For a private job, before its ranks start: draws its secret, and opens the listener. Port 0 is any free one. */
bool rendezvous_prepare(Rendezvous *rendezvous, Error *err);
/* Returns 0 with sockets to every rank, or else the status to exit with. Nothing listens afterwards. */
int rendezvous_join(Rendezvous *rendezvous, double timeout, Sockets **to_rank, Error *err);
