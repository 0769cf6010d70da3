/* `lockstep repro`: a model of another trainer, the "peer", fails on a real model and real data. Only this folder may
 * let ranks diverge, or fork, and nothing else includes it. docs/repro.md describes a scenario's file. */
#pragma once
#include "base/file.h"
#include "train/step.h"

typedef enum { FINISH, STALL, WRONG_PAIRING, CUT_IMAGE, FROZEN_LOADER, OUTCOMES } Outcome;

/* How the peer behaves. Its ZeRO stage is the flag's. */
typedef struct {
    enum { EXPERTS_USED, EXPERTS_ALL, EXPERTS_BLOCK } experts;
    enum { BATCHES_OWN, BATCHES_SAME, BATCHES_PADDED } batches;
    int dummy_image;
    json_int_t bucket_size;
} Peer;

/* A scenario, or one of its controls, with its model and data open in this process. */
typedef struct {
    json_t *json, *flags;
    const char *name;
    const char *fault; /* may be NULL */
    Outcome expected;
    int ranks, nodes;
    int packs; /* per rank per step */
    Peer peer;
    Path scratch; /* a folder of its own, for random weights and lockstep's output */
    Options options;
    Job job;

    const World *live; /* NULL unless the failure is really to happen */
    Text findings;
} Scenario;

extern const char *const OUTCOME_NAMES[OUTCOMES];

/* scenario.c. `name` is a file, or the start of the name of a scenario that comes with lockstep. */
bool scenario_find(const char *name, Path *path, Error *err);
void scenarios_list(Text *appended);
/* `control` changes the file's scenario, or is NULL. So does `ranks`, unless it is 0. Close it also after a failure. */
bool scenario_open(Scenario *s, const char *path, json_t *control, int ranks, Error *err);
/* Lifts the limit on a sample's length if `uncut`. */
bool scenario_index(Scenario *s, bool uncut, Error *err);
/* If the run is live: prints the findings so far and removes the scratch folder, since the process may not return. */
void scenario_before_stalling(Scenario *s);
void scenario_close(Scenario *s);

/* The peer's mechanisms, in order.c and loading.c. Each adds what it sees to the findings. */
typedef bool Mechanism(Scenario *s, Outcome *outcome, Error *err);
Mechanism run_collectives, run_truncation, run_preprocessing;

/* contrast.c: runs `lockstep train` on the scenario's input, undisturbed and with its faults, and prints how it went.
 */
bool run_lockstep(const Scenario *s, Error *err);
