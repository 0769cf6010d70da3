#include "model/blocks/experts.h"

void experts_lay_out_scratch(Experts *e, const ModelOptions *o, Allocator scratch) {
    int64_t pairs = most_pairs(o, e->config), H = e->mlp.gate_up.in;
    gated_mlp_lay_out_scratch(&e->mlp, o, pairs_per_window(o, e->config), scratch);
    e->offsets = TAKE(scratch, int32_t, e->config->experts + 1);
    e->pair_at = TAKE(scratch, int32_t, pairs);
    e->place_of = TAKE(scratch, int32_t, pairs);
    e->sorted = take(scratch, e->mlp.window_rows * H);

    /* Under expert parallelism y starts at zero, and joins the residual stream later. */
    bool rounds_often = o->type != TYPE_F32 && pairs > e->mlp.window_rows && o->ep_size == 1;
    int64_t shared = scratch.arena->used; /* by forward and backward */
    e->sums = rounds_often ? TAKE(scratch, float, (o->capacity.rows * H)) : NULL;
    scratch.arena->used = shared;
    if (o->training) e->d_sorted = take(scratch, e->mlp.window_rows * H);
}

/* Sorts the pairs that chose this rank's experts. */
static Routes sort_by_expert(const Pass *p, const Experts *e, ExpertRows rows) {
    Range own = experts_of(e->config->experts, p->options->ep_size, p->options->ep_rank);
    Routes routes = {.choices = rows.choices,
                     .offsets = e->offsets,
                     .pair_at = e->pair_at,
                     .place_of = e->place_of,
                     .tokens = rows.count,
                     .k = e->config->top_k,
                     .first_expert = own.first,
                     .experts = range_size(own)};
    RUN(p, sort_routes, &routes);
    return routes;
}

/* The host never learns how many pairs came, so it queues windows for the most that can. */
static int64_t most_places(const Routes *routes) { return routes->tokens * min64(routes->k, routes->experts); }

static Rows window_of(const Experts *e, const Routes *routes, ExpertRows rows) {
    return (Rows){.count = min64(e->mlp.window_rows, most_places(routes) - routes->first),
                  .first = routes->first,
                  .keys = rows.keys,
                  .routes = routes};
}

static PermuteArgs permutation(const Pass *p, const Experts *e, Rows window, void *tokens, void *sorted) {
    return (PermuteArgs){.type = p->type,
                         .tokens = tokens,
                         .sorted = sorted,
                         .rows = window.count,
                         .width = e->mlp.gate_up.in,
                         .routes = window.routes};
}

static void cast(const Pass *p, void *to, Type to_type, const void *from, Type from_type, int64_t count) {
    RUN(p, sum,
        &(SumArgs){.out_type = to_type, .in_type = from_type, .out = to, .in = from, .count = count, .parts = 1});
}

/* A row's experts fall in several windows, and y is the residual stream, which must be rounded only once. */
void experts_forward(const Pass *p, const Experts *e, ExpertRows rows) {
    Routes routes = sort_by_expert(p, e, rows);
    int64_t elements = rows.count * e->mlp.gate_up.in;
    if (e->sums) cast(p, e->sums, TYPE_F32, rows.y, p->type, elements);
    for (; routes.first < most_places(&routes); routes.first += e->mlp.window_rows) {
        Rows window = window_of(e, &routes, rows);
        PermuteArgs x = permutation(p, e, window, rows.x, e->sorted);
        PermuteArgs y = permutation(p, e, window, e->sums ? e->sums : rows.y, e->sorted);
        y.wide_tokens = e->sums != NULL;
        RUN(p, permute, &x);
        gated_window_forward(p, &e->mlp, window, y.sorted, x.sorted, OVERWRITE);
        RUN(p, unpermute, &y);
    }
    if (e->sums) cast(p, rows.y, p->type, e->sums, TYPE_F32, elements);
}

void experts_backward(const Pass *p, const Experts *e, ExpertRows rows) {
    Routes routes = sort_by_expert(p, e, rows);
    zero_elements(p, rows.d_x, rows.count * e->mlp.gate_up.in);
    for (; routes.first < most_places(&routes); routes.first += e->mlp.window_rows) {
        Rows window = window_of(e, &routes, rows);
        PermuteArgs x = permutation(p, e, window, rows.x, e->sorted);
        PermuteArgs d_y = permutation(p, e, window, rows.d_y, e->d_sorted);
        PermuteArgs d_x = permutation(p, e, window, rows.d_x, e->d_sorted);
        RUN(p, permute, &x);
        RUN(p, permute, &d_y);
        gated_window_backward(p, &e->mlp, window, d_x.sorted, rows.d_choices, d_y.sorted, x.sorted, OVERWRITE);
        RUN(p, unpermute, &d_x);
    }
}
