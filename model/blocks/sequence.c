#include "model/blocks/sequence.h"

/* The kernel wants as many query heads for each key-value head. That is the most that never span two of the model's. */
int64_t own_kv_heads(const AttentionConfig *c, int64_t members) {
    int64_t own = c->heads / members, group = c->heads / c->kv_heads, sharing = min64(own, group);
    while (own % sharing || group % sharing) sharing--;
    return own / sharing;
}

void sequence_declare(Channel channels[MAX_CHANNELS], const TextConfig *text, const ModelOptions *o) {
    int N = o->sp_size;
    if (N == 1) return;
    const AttentionConfig *a = &text->attention;
    const DeltaNetConfig *d = &text->deltanet;
    int64_t T = o->capacity.rows, queries = a->heads / N * a->head_dim, keys = own_kv_heads(a, N) * a->head_dim;
    int64_t values = d->heads / N * d->head_dim, keys_and_gates = 2 * (d->key_heads * d->head_dim + d->heads) / N;
    const ExchangeKind crosses = EXCHANGE_ALL_TO_ALL;
    channels[CHANNEL_ATTENTION_INPUTS] = (Channel){"attention inputs", crosses, N, o->type, T * (queries + 2 * keys)};
    channels[CHANNEL_ATTENTION_OUTPUTS] = (Channel){"attention outputs", crosses, N, o->type, T * queries};
    channels[CHANNEL_DELTANET_INPUTS] =
        (Channel){"DeltaNet inputs", crosses, N, o->type, T * (values + keys_and_gates)};
    channels[CHANNEL_DELTANET_OUTPUTS] = (Channel){"DeltaNet outputs", crosses, N, o->type, T * values};
    channels[CHANNEL_LOADS] =
        (Channel){"loads", EXCHANGE_ALL_GATHER, N, TYPE_F32, text->layers * 2 * text->moe.experts};
    channels[CHANNEL_LOSSES] = (Channel){"losses", EXCHANGE_ALL_GATHER, N, TYPE_F32, 2 * T};
}

static void *part_of_channel(const Exchange *e, SequenceChannel c, int part) {
    return element_at(e->arrays[c], part * e->channels[c].count, e->channels[c].type);
}

/* Crossing. A part of the channel is (rows of a member, the tensors' own heads side by side). */

typedef enum { SEND, RECEIVE } Direction;

/* Some columns of some rows. */
typedef struct {
    void *at;
    int64_t stride;
} Block;

static void copy_block(const Pass *p, Direction direction, Block tensor, Block channel, MoveRowsArgs move) {
    Block to = direction == SEND ? channel : tensor, from = direction == SEND ? tensor : channel;
    move.out = to.at;
    move.out_stride = to.stride;
    move.in = from.at;
    move.in_stride = from.stride;
    move_rows(p, move);
}

/* This rank's heads, of a member's rows. */
static void copy_by_heads(const Pass *p, Direction direction, const Columns *c, int member, Block channel) {
    Range rows = rows_of_member(p->options, p->pack->all_rows, member);
    Block tensor = {row_at(p, c->array[BY_HEADS], rows.first, c->stride[BY_HEADS]), c->stride[BY_HEADS]};
    copy_block(p, direction, tensor, channel,
               (MoveRowsArgs){.count = range_size(rows), .width = c->own_heads * c->head_dim});
}

/* A member's heads, of this rank's rows: all at once, unless heads are repeated. */
static void copy_by_rows(const Pass *p, Direction direction, const Columns *c, int member, Block channel) {
    int64_t copies = c->own_heads * p->options->sp_size / c->heads, at_once = copies == 1 ? c->own_heads : 1;
    for (int64_t head = member * c->own_heads; head < (member + 1) * c->own_heads; head += at_once) {
        Block tensor = {row_at(p, c->array[BY_ROWS], head / copies, c->head_dim), c->stride[BY_ROWS]};
        copy_block(p, direction, tensor, channel,
                   (MoveRowsArgs){.count = p->pack->rows,
                                  .width = at_once * c->head_dim,
                                  .accumulate = direction == RECEIVE && head % copies > 0});
        channel.at = row_at(p, channel.at, at_once, c->head_dim);
    }
}

static void cross(const Pass *p, const Exchange *e, const Crossing *crossing, Direction direction, Side side) {
    int N = p->options->sp_size;
    if (N == 1) return;
    int64_t width = e->channels[crossing->channel].count / p->options->capacity.rows;
    for (int member = 0; member < N; member++) {
        void *part = part_of_channel(e, crossing->channel, direction == SEND ? member : N + member);
        int64_t column = 0;
        for (const Columns *c = crossing->columns; c < crossing->columns + MAX_COLUMNS && c->heads; c++) {
            Block channel = {element_at(part, column, p->type), width};
            if (side == BY_ROWS)
                copy_by_rows(p, direction, c, member, channel);
            else
                copy_by_heads(p, direction, c, member, channel);
            column += c->own_heads * c->head_dim;
        }
        assert(column == width);
    }
}

void sequence_send(const Pass *p, const Exchange *e, Crossing crossing, Side from) {
    cross(p, e, &crossing, SEND, from);
}

void sequence_receive(const Pass *p, const Exchange *e, Crossing crossing, Side to) {
    cross(p, e, &crossing, RECEIVE, to);
}

/* Results */

void sequence_send_loads(const Pass *p, const Exchange *e) {
    RUN(p, copy, part_of_channel(e, CHANNEL_LOADS, p->options->sp_rank), p->output->load,
        e->channels[CHANNEL_LOADS].count * sizeof(float));
}

void sequence_receive_loads(const Pass *p, const Exchange *e) {
    if (p->options->sp_size == 1) return;
    RUN(p, sum,
        &(SumArgs){.out_type = TYPE_F32,
                   .in_type = TYPE_F32,
                   .out = p->output->load,
                   .in = e->arrays[CHANNEL_LOADS],
                   .count = e->channels[CHANNEL_LOADS].count,
                   .parts = p->options->sp_size});
}

/* A member's part holds its labels' losses, and then their predictions. */

void sequence_send_losses(const Pass *p, const Exchange *e) {
    Range labels = p->pack->own_labels;
    float *part = part_of_channel(e, CHANNEL_LOSSES, p->options->sp_rank);
    int64_t count = range_size(labels);
    RUN(p, copy, part, p->output->losses + labels.first, count * sizeof *part);
    RUN(p, copy, part + count, p->output->predictions + labels.first, count * sizeof *part);
}

void sequence_receive_losses(const Pass *p, const Exchange *e) {
    const HostPack *pack = p->pack;
    for (int member = 0; member < p->options->sp_size; member++) {
        if (member == p->options->sp_rank) continue;
        Range rows = rows_of_member(p->options, pack->all_rows, member);
        Range labels = entries_within(pack->input.label_rows, pack->n_labels,
                                      (Range){rows.first - pack->first_row, rows.end - pack->first_row});
        const float *part = part_of_channel(e, CHANNEL_LOSSES, member);
        int64_t count = range_size(labels);
        RUN(p, copy, p->output->losses + labels.first, part, count * sizeof *part);
        RUN(p, copy, p->output->predictions + labels.first, part + count, count * sizeof *part);
    }
}
