/* Small exchanges of host bytes, by which ranks come to one decision. Each is a plan of one collective, run by the
 * executor. Every rank must call them in the same order. A failed link ends the job through the watchdog. */
#pragma once
#include "base/json.h"
#include "base/text.h"
#include "dist/transport.h"

/* `all` is (ranks, bytes). `what` names the exchange in reports. */
void share(World world, const char *what, const void *mine, void *all, int64_t bytes);
/* Appends rank r's text to all[r]. */
void share_texts(World world, const char *what, const Text *mine, Text *all);
/* The same for a string. Release the result with texts_free(). */
Text *share_string(World world, const char *what, const char *mine);
void texts_free(Text *texts, int count);
/* Gives every rank the bytes of rank 0. */
void share_from_first(World world, const char *what, void *bytes, int64_t size);

/* Ranks that share a host's name share a node. A launcher that gives a LOCAL_RANK knows better which GPU is whose:
 * it may run two of its nodes on one host, or on two hosts of one name. */
typedef struct {
    int ranks;     /* on this rank's node */
    int gpu, gpus; /* which of the GPUs that it sees is this rank's, and how many it must see */
    int run;       /* ranks per node if the nodes are runs of so many, as two-level exchanges need; else all ranks */
} Node;

Node find_node(World world);

/* True if `ok` on every rank. Otherwise every rank gets the message of the first that failed. */
bool agree(World world, bool ok, Error *err);
/* The same for a failure in a running job, whose message names rank 0 too. */
bool agree_naming_rank(World world, bool ok, Error *err);
/* True if every rank has the same facts, which this releases. Otherwise names the first that differs, and the ranks in
 * the minority. */
bool agree_on(World world, json_t *facts, Error *err);
/* Reports an agreed error once in each log, and returns the status. */
int report_agreed(World world, const Error *err, int status);
