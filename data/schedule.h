/* The schedule as the loader reads it. */
#pragma once
#include "data/dataset.h"
#include "data/packer.h"

/* One epoch's order, worked out when first asked for. Starts as {0}; release `packs` with lists_free(). */
typedef struct {
    int64_t number;
    Lists packs;      /* of samples; when not packing, a list is a whole step */
    double imbalance; /* of the step last asked for */
} Epoch;

struct Schedule {
    const Dataset *dataset;
    ScheduleOptions options;
    ScheduleSize size;
    int32_t *samples; /* (size.samples) ids; when packing, in the order of their classes */
    SizeClass *classes;
    int32_t n_classes;
    Lists packs;             /* of classes, when packing */
    Capacity most;           /* in a pack, with its tiles in units, as the classes count them */
    const float *references; /* see schedule_use_references(); or NULL */
    Epoch listed;            /* by schedule_step_samples() */
};

/* The samples of each pack that one consumer has in a step. Release with lists_free(). */
Lists schedule_step(const Schedule *schedule, Epoch *epoch, int64_t step, int consumer, int consumers);
