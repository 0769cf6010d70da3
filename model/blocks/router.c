#include "model/blocks/router.h"

#include <math.h>

#include "model/blocks/inspect.h"
#include "model/blocks/projection.h"

/* The gate is declared as a tensor, since LoRA never adapts it. */
Router router_declare(Scope s, const MoeConfig *c, int64_t width) {
    Param weight =
        declare_tensor(&s, (TensorSpec){.name = "weight", .shape = SHAPE(c->experts, width), .decays = true});
    return (Router){.config = c, .gate = {.weight = weight, .in = width, .out = c->experts}};
}

void router_lay_out_saved(Router *r, int64_t rows, Allocator saved) {
    r->logits = take(saved, rows * r->config->experts);
    r->choices = TAKE(saved, Choice, rows * r->config->top_k);
}

void router_lay_out_scratch(Router *r, int64_t rows, Allocator scratch) {
    r->d_logits = take(scratch, rows * r->config->experts);
}

static RouteArgs route_of(const Pass *p, const Router *r, Rows rows) {
    return (RouteArgs){.type = p->type,
                       .choices = r->choices,
                       .logits = r->logits,
                       .d_logits = r->d_logits,
                       .rows = rows.count,
                       .experts = r->config->experts,
                       .k = r->config->top_k,
                       .normalize = r->config->normalize_top_k};
}

void router_forward(const Pass *p, const Router *r, Rows rows, float *load, const void *x) {
    RouteArgs route = route_of(p, r, rows);
    route.load = load;
    project(p, &r->gate, rows, r->logits, x, OVERWRITE);
    inspect(p, "router logits", r->logits, rows.count * r->config->experts);
    RUN(p, route, &route);
}

void router_backward(const Pass *p, const Router *r, Rows rows, void *d_x, const float *d_choices, const void *x) {
    double coef = p->options->aux_loss_coef, pairs = (double)max64(p->pack->all_rows * r->config->layers, 1);
    RouteArgs route = route_of(p, r, rows);
    route.d_choices = d_choices;
    route.load = coef > 0 ? p->output->total_load : NULL;
    route.balance = (float)(coef * p->pack->weight * (double)r->config->experts / (pairs * pairs));
    RUN(p, route_backward, &route);
    project_backward(p, &r->gate, rows, d_x, r->d_logits, x, ACCUMULATE);
}

double router_aux_loss(const HostPack *pack, const MoeConfig *c, double coef) {
    const float *chosen = pack->output.total_load, *probability = chosen + c->experts;
    double pairs = (double)(pack->all_rows * c->layers), loss = 0;
    for (int64_t e = 0; e < c->experts; e++)
        loss += coef * pack->weight * (double)c->experts * (chosen[e] / pairs) * (probability[e] / pairs);
    return loss;
}

/* Averaged over the layers with experts. A dense layer's load is zero. */
double router_imbalance(const HostPack *pack, const TextConfig *text) {
    const MoeConfig *c = &text->moe;
    double mean = (double)(pack->all_rows * c->top_k) / (double)c->experts, imbalance = 0;
    for (int64_t layer = 0; layer < text->layers; layer++) {
        const float *chosen = pack->output.load + layer * 2 * c->experts;
        float busiest = 0;
        for (int64_t e = 0; e < c->experts; e++) busiest = fmaxf(busiest, chosen[e]);
        imbalance += busiest / mean / (double)c->layers;
    }
    return imbalance;
}
