#include "model/blocks/exchange.h"

#include <stdio.h>

/* A slice's rows in a full pack. */
static Range slice_rows(const ModelOptions *o, int slice) {
    return (Range){o->capacity.rows * slice / o->expert_slices, o->capacity.rows * (slice + 1) / o->expert_slices};
}

static int channel_of(int slice, ChannelId id) { return slice * SLICE_CHANNELS + (int)id; }

/* Declaring */

static void declare_slice(Channel *channels, const Parameters *table, const ModelOptions *o, bool training, int slice) {
    const TextConfig *text = &table->config->text;
    const struct {
        const char *name;
        ExchangeKind exchange;
        Type type;
        int64_t per_row;
        bool is_used;
    } kinds[SLICE_CHANNELS] = {
        [CHANNEL_X] = {"rows", EXCHANGE_ALL_GATHER, o->type, text->width, true},
        [CHANNEL_CHOICES] = {"choices", EXCHANGE_ALL_GATHER, TYPE_BYTE, text->moe.top_k * sizeof(Choice), true},
        [CHANNEL_KEYS] = {"dropout keys", EXCHANGE_ALL_GATHER, TYPE_BYTE, sizeof(uint64_t),
                          (training || o->scores_first) && has_dropout(table)},
        [CHANNEL_D_Y] = {"row gradients", EXCHANGE_ALL_GATHER, o->type, text->width, training},
        [CHANNEL_RESULT] = {"results", EXCHANGE_REDUCE_SCATTER, o->type, text->width, true},
        [CHANNEL_D_CHOICES] = {"choice gradients", EXCHANGE_REDUCE_SCATTER, TYPE_F32, text->moe.top_k, training},
    };
    for (ChannelId id = 0; id < SLICE_CHANNELS; id++) {
        if (!kinds[id].is_used) continue;
        Channel *channel = &channels[channel_of(slice, id)];
        *channel = (Channel){.exchange = kinds[id].exchange,
                             .members = o->ep_size,
                             .type = kinds[id].type,
                             .count = kinds[id].per_row * range_size(slice_rows(o, slice))};
        snprintf(channel->name, sizeof channel->name, "%s, slice %d", kinds[id].name, slice);
    }
}

void exchange_declare(Channel channels[MAX_CHANNELS], const Parameters *table, const ModelOptions *o, bool training) {
    if (o->ep_size == 1) return;
    for (int slice = 0; slice < o->expert_slices; slice++) declare_slice(channels, table, o, training, slice);
}

void exchange_lay_out(Exchange *e, Arena *scratch) {
    for (int c = 0; c < MAX_CHANNELS; c++)
        e->arrays[c] = arena_take(scratch, FOR_TRANSFERS, channel_bytes(&e->channels[c]));
}

static ChannelSet used_channels(const Channel *channels, Range slices, ExchangeKind exchange, bool backward) {
    ChannelSet set = 0;
    for (int c = (int)slices.first * SLICE_CHANNELS; c < slices.end * SLICE_CHANNELS; c++) {
        bool is_gradient = c % SLICE_CHANNELS == CHANNEL_D_Y || c % SLICE_CHANNELS == CHANNEL_D_CHOICES;
        if (channels[c].count && channels[c].exchange == exchange && (backward || !is_gradient)) set |= channel_bit(c);
    }
    return set;
}

ChannelSet exchange_outbound(const Channel channels[MAX_CHANNELS], Range slices, bool backward) {
    return used_channels(channels, slices, EXCHANGE_ALL_GATHER, backward);
}

ChannelSet exchange_inbound(const Channel channels[MAX_CHANNELS], Range slices, bool backward) {
    return used_channels(channels, slices, EXCHANGE_REDUCE_SCATTER, backward);
}

/* Running */

static void *own_part(const Pass *p, const Exchange *e, int slice, ChannelId id) {
    int c = channel_of(slice, id);
    return element_at(e->arrays[c], p->options->ep_rank * e->channels[c].count, e->channels[c].type);
}

/* The pack's own rows that fall in a slice. A short pack has none in the last slices. */
static ExpertRows rows_in_slice(const Pass *p, ExpertRows own, int slice) {
    const TextConfig *text = &p->parameters->config->text;
    Range all = slice_rows(p->options, slice);
    return (ExpertRows){.count = range_size(range_overlap(all, (Range){0, own.count})),
                        .choices = own.choices + all.first * text->moe.top_k,
                        .keys = keys_from(p, own.keys, all.first),
                        .x = row_at(p, own.x, all.first, text->width),
                        .y = row_at(p, own.y, all.first, text->width),
                        .d_x = row_at(p, own.d_x, all.first, text->width),
                        .d_y = row_at(p, own.d_y, all.first, text->width),
                        .d_choices = element_at(own.d_choices, all.first * text->moe.top_k, TYPE_F32)};
}

/* A channel always travels whole. Rows past the pack's end choose no expert, so nothing reads the rest of them. */
void exchange_send(const Pass *p, const Exchange *e, ExpertRows own) {
    const TextConfig *text = &p->parameters->config->text;
    for (int slice = 0; slice < p->options->expert_slices; slice++) {
        ExpertRows rows = rows_in_slice(p, own, slice);
        void *choices = own_part(p, e, slice, CHANNEL_CHOICES);
        copy_elements(p, own_part(p, e, slice, CHANNEL_X), rows.x, rows.count * text->width);
        RUN(p, fill, choices, 0xff, e->channels[channel_of(slice, CHANNEL_CHOICES)].count);
        RUN(p, copy, choices, rows.choices, rows.count * text->moe.top_k * sizeof(Choice));
        if (rows.keys) RUN(p, copy, own_part(p, e, slice, CHANNEL_KEYS), rows.keys, rows.count * sizeof(uint64_t));
        if (rows.d_y) copy_elements(p, own_part(p, e, slice, CHANNEL_D_Y), rows.d_y, rows.count * text->width);
    }
}

ExpertRows exchange_gathered(const Pass *p, const Exchange *e, int slice) {
    void *const *arrays = e->arrays + channel_of(slice, CHANNEL_X);
    return (ExpertRows){.count = p->options->ep_size * range_size(slice_rows(p->options, slice)),
                        .choices = arrays[CHANNEL_CHOICES],
                        .keys = p->pack->has_draws && has_dropout(p->parameters) ? arrays[CHANNEL_KEYS] : NULL,
                        .x = arrays[CHANNEL_X],
                        .y = arrays[CHANNEL_RESULT],
                        .d_x = arrays[CHANNEL_RESULT],
                        .d_y = arrays[CHANNEL_D_Y],
                        .d_choices = arrays[CHANNEL_D_CHOICES]};
}

void exchange_receive(const Pass *p, const Exchange *e, ExpertRows own) {
    for (int slice = 0; slice < p->options->expert_slices; slice++) {
        ExpertRows rows = rows_in_slice(p, own, slice);
        RUN(p, sum,
            &(SumArgs){.out_type = p->type,
                       .in_type = p->type,
                       .out = rows.y,
                       .in = own_part(p, e, slice, CHANNEL_RESULT),
                       .count = rows.count * p->parameters->config->text.width,
                       .parts = 1,
                       .accumulate = true});
    }
}

void exchange_receive_gradients(const Pass *p, const Exchange *e, ExpertRows own) {
    const TextConfig *text = &p->parameters->config->text;
    for (int slice = 0; slice < p->options->expert_slices; slice++) {
        ExpertRows rows = rows_in_slice(p, own, slice);
        copy_elements(p, rows.d_x, own_part(p, e, slice, CHANNEL_RESULT), rows.count * text->width);
        RUN(p, copy, rows.d_choices, own_part(p, e, slice, CHANNEL_D_CHOICES),
            rows.count * text->moe.top_k * sizeof(float));
    }
}
