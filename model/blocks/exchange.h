/* Expert parallelism, as far as the model sees it. A channel is an array with one part for each rank of the group. A
 * stage fills this rank's part, the plan all-gathers the channel, this rank's experts run on all of it, and the plan
 * reduce-scatters their results. Sizes are fixed, so no rank ever needs a count from another.
 *
 * Experts act on each row alone, so a pack's rows go in slices, each with channels of its own. One slice then travels
 * while the experts work on another:
 *
 *     compute    attention          experts 0    experts 1    experts 2            combine
 *     transfer              out 0   out 1, 2     back 0       back 1       back 2 */
#pragma once
#include "model/blocks/experts.h"

/* The channels of one slice. */
typedef enum {
    CHANNEL_X, /* these four go out */
    CHANNEL_CHOICES,
    CHANNEL_KEYS,
    CHANNEL_D_Y,
    CHANNEL_RESULT, /* these two come back. The result is y in forward, and d_x in backward. */
    CHANNEL_D_CHOICES,
    SLICE_CHANNELS,
} ChannelId;

enum { MAX_SLICES = 4, EXPERT_CHANNELS = MAX_SLICES * SLICE_CHANNELS };

typedef struct {
    Channel channels[MAX_CHANNELS]; /* (MAX_SLICES, SLICE_CHANNELS), and then those of sequence.h */
    void *arrays[MAX_CHANNELS];     /* in scratch */
} Exchange;

/* Those that a pass does not use are left empty. */
void exchange_declare(Channel channels[MAX_CHANNELS], const Parameters *parameters, const ModelOptions *options,
                      bool training);
void exchange_lay_out(Exchange *exchange, Arena *scratch); /* once all its channels are declared */

/* The channels that carry some slices' rows to the experts, and those that carry the results back. */
ChannelSet exchange_outbound(const Channel channels[MAX_CHANNELS], Range slices, bool backward);
ChannelSet exchange_inbound(const Channel channels[MAX_CHANNELS], Range slices, bool backward);

/* Copies the pack's x, choices and keys into this rank's parts, and its d_y unless that is NULL. */
void exchange_send(const Pass *p, const Exchange *exchange, ExpertRows own);
/* Every rank's rows of a slice, once they are gathered. */
ExpertRows exchange_gathered(const Pass *p, const Exchange *exchange, int slice);
/* Once the results are back: the first adds them to the pack's y, and the second sets its d_x and d_choices. */
void exchange_receive(const Pass *p, const Exchange *exchange, ExpertRows own);
void exchange_receive_gradients(const Pass *p, const Exchange *exchange, ExpertRows own);
