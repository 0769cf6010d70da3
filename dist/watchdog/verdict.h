/* Who is at fault, from what the ranks last said of themselves. The watchdog and `explain` share the wording. */
#pragma once
#include "dist/watchdog/flight.h"

typedef enum {
    NO_FAILURE,
    FAILURE_ERROR,   /* a rank said so */
    FAILURE_ABSENT,  /* it never came to the roll call */
    FAILURE_SILENT,  /* its watchdog no longer answers */
    FAILURE_CUT_OFF, /* it is among the few that still answer */
    FAILURE_KILLED,  /* its record ends early; this and the next are known only afterwards */
    FAILURE_CRASHED,
    FAILURE_STUCK, /* it neither waits nor advances */
    FAILURE_DIVERGED,
    FAILURE_LINK,
} FailureKind;

/* Of the ranks that are silent, killed or stuck, those that have been so for `seconds` are at fault. */
typedef struct {
    FailureKind kind;
    double seconds;
} Verdict;

/* `seen` is in rank order, and may hold only some ranks. One that has been silent for `overdue` has missed its turn. */
Verdict verdict_reach(const Status *seen, int count, double timeout, double overdue);
/* A rank that has lost most of those it hears from, all on other hosts, is more likely cut off than they are dead. */
Verdict verdict_as_seen_from(const char *host, Verdict verdict, const Status *seen, int count);
bool verdict_blames(Verdict verdict, const Status *status);
bool verdict_blames_any(Verdict verdict, const Status *seen, int count);
/* The first line names the ranks at fault, and no line names another. */
void verdict_write(Verdict verdict, const Status *seen, int count, Text *report);

Str describe_place(const Place *place);
/* "rank 1, rank 4 to rank 7 and rank 9", from ascending numbers. */
Str name_ranks(const int *ranks, int count);
/* "node 1 and node 3", for those ranks. It is "" if `ranks_per_node` is 0. */
Str name_nodes(const int *ranks, int count, int ranks_per_node);
