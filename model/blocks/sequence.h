/* Sequence parallelism, as far as the model sees it. N ranks share a pack, and each keeps 1/N of its rows. Only
 * attention and DeltaNet, the mixers, need other rows, and they take each head alone. So an all-to-all before a mixer
 * gives each rank all rows of 1/N of the heads, and one after it gives the rows back, as in DeepSpeed-Ulysses:
 *
 *     own rows, all heads     projections                               output, feed-forward
 *     transfer                              inputs             outputs
 *     all rows, own heads                            mixer
 *
 * Backward sends the gradients through the same two channels, the other way. A channel has room for a full pack and
 * always travels whole. The functions that run do nothing if N is 1. */
#pragma once
#include <assert.h>

#include "model/blocks/exchange.h"

typedef enum {
    CHANNEL_ATTENTION_INPUTS = EXPERT_CHANNELS,
    CHANNEL_ATTENTION_OUTPUTS,
    CHANNEL_DELTANET_INPUTS,
    CHANNEL_DELTANET_OUTPUTS,
    CHANNEL_LOADS,  /* the routers', since the auxiliary loss is not a sum over rows */
    CHANNEL_LOSSES, /* and predictions, so that each rank can report on whole samples */
} SequenceChannel;

static_assert(CHANNEL_LOSSES + 1 == MAX_CHANNELS, "every channel has a place in the outline");

typedef enum { BY_ROWS, BY_HEADS, SIDES } Side;

/* One tensor, as it lies on each side: (own rows, heads, head_dim) and (all rows, own_heads, head_dim). The two may be
 * the same memory. If the ranks' heads come to more than `heads`, each is repeated, and its copies come back added. */
typedef struct {
    void *array[SIDES];
    int64_t stride[SIDES];
    int64_t heads, own_heads, head_dim;
} Columns;

enum { MAX_COLUMNS = 5 };

/* The tensors that cross together. */
typedef struct {
    SequenceChannel channel;
    Columns columns[MAX_COLUMNS]; /* the rest are zero */
} Crossing;

/* The key-value heads that each rank holds, copies included. */
int64_t own_kv_heads(const AttentionConfig *config, int64_t members);

void sequence_declare(Channel channels[MAX_CHANNELS], const TextConfig *text, const ModelOptions *options);

void sequence_send(const Pass *p, const Exchange *exchange, Crossing crossing, Side from);
void sequence_receive(const Pass *p, const Exchange *exchange, Crossing crossing, Side to);

/* Each pair makes a part of the PackOutput that of the whole pack. */
void sequence_send_loads(const Pass *p, const Exchange *exchange);
void sequence_receive_loads(const Pass *p, const Exchange *exchange);
void sequence_send_losses(const Pass *p, const Exchange *exchange);
void sequence_receive_losses(const Pass *p, const Exchange *exchange);
