/* A job's device: choosing it, connecting it to the other ranks', and taking its memory. */
#pragma once
#include "dist/agree.h"
#include "train/job.h"

/* The CPU stands in for a GPU only where there is none. This needs no other rank. */
bool device_open(Job *job, Node node, Error *err);
/* For a job whose memory is measured: starts its engine. Every rank calls it together, and gets the same answer. */
bool device_start(Job *job, Error *err);
/* Frees the job's memory, also after a failure. */
void device_stop(Job *job);
