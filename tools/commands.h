/* The subcommands. Each returns the exit status, having reported its own error. */
#pragma once
#include "dist/transport.h"
#include "train/train.h"

/* These run as one process, and join no other. */
int command_plan(Options *options);
int command_data(Options *options);
int command_tokenize(Options *options);
int command_explain(Options *options);

/* These run on every rank, after main has started the watchdog and the ranks have agreed that their flags parse. Every
 * rank returns the same status, and rank 0 alone has reported the error. */
int command_eval(Options *options, World world);
int command_init(Options *options, World world);
int command_merge(Options *options, World world);
int command_generate(Options *options, World world);
int command_replay(Options *options, World world);
int command_repro(Options *options, World world);
int command_selftest(Options *options, World world);
