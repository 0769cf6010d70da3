/* All that the plan compiler knows of a model: the sizes of its buffers, and the order of its stages with the buffers
 * that each one touches. model/ writes it and dist/ reads it. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

#include "base/number.h"

enum { POOLS = 4, PARAM_GROUPS = 3, MAX_STAGE_BUFFERS = 2, MAX_CHANNELS = 30, NAME_BYTES = 40 };

/* Parameters laid end to end, which are sharded, gathered and reduced as one. */
typedef struct {
    char name[NAME_BYTES];
    int64_t size;    /* elements */
    int64_t decayed; /* weight decay applies to the first so many */
    int64_t experts; /* if not 0, it is so many equal blocks, which expert-parallel ranks divide among them */
    int pool;        /* buffers of a pool take turns in its slots; those used in succession should differ */
    int param_group; /* the optimiser's, as in PyTorch: each has its own hyperparameters */
    bool trained;
} Buffer;

/* The experts of one expert-parallel rank. Counts differ by at most one. */
static inline Range experts_of(int64_t experts, int ep_size, int ep_rank) {
    return (Range){experts * ep_rank / ep_size, experts * (ep_rank + 1) / ep_size};
}

/* The elements of a buffer that one expert-parallel rank works with. */
static inline Range owned_part(const Buffer *buffer, int ep_size, int ep_rank) {
    if (!buffer->experts) return (Range){0, buffer->size};
    Range experts = experts_of(buffer->experts, ep_size, ep_rank);
    int64_t block = buffer->size / buffer->experts;
    return (Range){experts.first * block, experts.end * block};
}

typedef struct {
    int count, at[MAX_STAGE_BUFFERS];
} BufferList;

/* What the plan does with a channel, between the stage that fills it and the stage that consumes it. */
typedef enum {
    EXCHANGE_ALL_GATHER,     /* each member fills its own part, and all get every part */
    EXCHANGE_REDUCE_SCATTER, /* each fills every part, and gets the sum of its own */
    EXCHANGE_ALL_TO_ALL,     /* each fills a part for every member; those sent to it land after these, in their order */
} ExchangeKind;

/* An array that neighbouring ranks exchange: (members, count), with one part for each. An all-to-all's is twice that.
 */
typedef struct {
    char name[NAME_BYTES];
    ExchangeKind exchange;
    int members;
    Type type;
    int64_t count; /* 0 if the channel is not used */
} Channel;

static inline int64_t channel_bytes(const Channel *c) {
    return (c->exchange == EXCHANGE_ALL_TO_ALL ? 2 : 1) * c->members * c->count * type_bytes(c->type);
}

typedef uint32_t ChannelSet; /* bit i stands for channel i */
static inline ChannelSet channel_bit(int channel) { return (ChannelSet)1 << channel; }

/* Work on one pack that needs no other rank. */
typedef struct {
    char name[NAME_BYTES];
    bool backward;
    bool takes_pack; /* it is the first to see a pack, which must be handed over just before */
    /* It keeps the scratch of the stage before, so a pack must run both before the next pack starts. Any other stage
     * takes over all scratch, in which the channels lie too. */
    bool continues;
    BufferList reads, writes; /* it reads the weights of these, and adds to the gradients of those */
    ChannelSet consumes;      /* they have been exchanged, and it is their only reader */
    ChannelSet fills;         /* their exchanges are issued as soon as it has run, lowest first */
} Stage;

typedef struct {
    const Buffer *buffers;
    Stage *stages;
    Channel channels[MAX_CHANNELS];
    int n_buffers, n_stages;
} Outline;
