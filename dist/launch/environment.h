/* What the flags and the launcher's variables say of this process. Reading them starts nothing. */
#pragma once
#include "dist/launch/launcher.h"
#include "dist/launch/rendezvous.h"

typedef struct {
    const char *launcher;  /* its name, or NULL */
    Launch launch;         /* if this process stands for a node, that of the node's first rank */
    int ranks_to_start;    /* 0 if it is a rank itself */
    Rendezvous rendezvous; /* unless the ranks join by MPI */
} Environment;

/* `flags` is as for launch(). After a failure, the place in the log is still right. */
bool environment_read(Environment *environment, const NodeFlags *flags, Error *err);
