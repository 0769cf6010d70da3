#include "model/model.h"

#include <math.h>
#include <stdlib.h>

#include "model/blocks/inspect.h"
#include "model/blocks/projection.h"
#include "model/costs.h"
#include "model/program.h"

struct Model {
    const Parameters *parameters;
    ModelOptions options;
    Program training, evaluation;
    HostPack *packs;   /* (packs_per_step) */
    Network *networks; /* (packs_in_flight) */
    LoraScratch lora;
    Inspector inspector;
    const Backend *backend;
    Stream *stream;
};

/* The most that one sequence-parallel rank computes. The first and the last of its views may reach beyond its rows.
 * Within one pair it may have the last of the pictures and then the first, and takes all between them too. */
static Capacity capacity_of_member(const ModelOptions *o, TileShape tile) {
    Capacity own = o->capacity;
    own.rows = rows_of_member(o, own.rows, 0).end;
    if (o->sp_size > 1 && tile.tokens)
        own.tiles = min64(own.tiles, max64(own.rows / tile.tokens + 2 * max64(own.largest_view, 1),
                                           o->pairs ? own.longest / tile.tokens : 0));
    return own;
}

Model *model_create(const Network *network, const ModelOptions *given) {
    Model *m = NEW(Model, 1);
    const ModelOptions *options = &m->options;
    m->parameters = network->parameters;
    m->options = *given;
    m->options.whole = given->capacity;
    m->options.capacity = capacity_of_member(given, m->parameters->tile);
    m->evaluation = program_create(network, options, false);
    if (options->training) m->training = program_create(network, options, true);
    m->packs = NEW(HostPack, options->packs_per_step);
    for (int i = 0; i < options->packs_per_step; i++)
        m->packs[i].samples = NEW(PackedSample, options->capacity.samples);
    m->networks = NEW(Network, options->packs_in_flight);
    for (int i = 0; i < options->packs_in_flight; i++) m->networks[i] = network_copy(network);
    return m;
}

void model_destroy(Model *m) {
    if (!m) return;
    program_free(&m->training);
    program_free(&m->evaluation);
    for (int i = 0; i < m->options.packs_per_step; i++) free(m->packs[i].samples);
    for (int i = 0; i < m->options.packs_in_flight; i++) network_free(&m->networks[i]);
    free(m->packs);
    free(m->networks);
    free(m);
}

static const Program *program_of(const Model *m, bool training) { return training ? &m->training : &m->evaluation; }

const Outline *model_outline(const Model *m, bool training) { return &program_of(m, training)->outline; }

/* Memory */

static LoraScratch lay_out_lora(const Model *m, Arena *device) {
    const ModelOptions *o = &m->options;
    TileShape tile = m->parameters->tile;
    int64_t tiles = tiles_per_chunk(o, tile);
    int64_t rows[PARTS] = {
        [PART_TOWER] = tiles * tile.rows, [PART_CONNECTOR] = tiles * tile.tokens, [PART_TEXT] = o->capacity.rows};
    int64_t expert_rows = pairs_per_window(o, &m->parameters->config->text.moe);
    return lora_lay_out(m->parameters, rows, expert_rows, (Allocator){device, FOR_SCRATCH, o->type});
}

/* All packs in flight share one scratch, which comes first. A trial lay-out, with its saved arrays thrown away, makes
 * the room for it. */
void model_lay_out(Model *m, Arena *device, Arena *pinned) {
    const ModelOptions *o = &m->options;
    Arena before_scratch = *device, thrown_away = {0};
    network_lay_out(&m->networks[0], o, &thrown_away, device);
    device->used = device->peak;
    m->lora = lay_out_lora(m, device);
    for (int i = 0; i < o->packs_in_flight; i++) {
        Arena scratch = before_scratch;
        network_lay_out(&m->networks[i], o, device, &scratch);
    }

    for (HostPack *pack = m->packs; pack < m->packs + o->packs_per_step; pack++) {
        arena_may_split(pinned);
        pack->input = pack_lay_out_input(m->parameters, o, pinned);
        if (keeps_pixels(o))
            pack->input.pixels = arena_take(pinned, FOR_ACTIVATIONS, o->capacity.tiles * m->parameters->tile.bytes);
        pack->output = pack_lay_out_output(m->parameters, o, pinned);
    }
    m->inspector.squares = arena_take(pinned, FOR_SCRATCH, sizeof(double));
}

const Network *model_network(const Model *m, int pack) { return &m->networks[pack % m->options.packs_in_flight]; }

LargestCalls model_largest_calls(const Model *m) {
    const ModelOptions *o = &m->options;
    const Network *n = &m->networks[0];
    const TextConfig *c = n->decoder.config;
    LinearArgs product = {.type = o->type, .rows = pairs_per_window(o, &c->moe), .scale = 1};
    LargestCalls calls = {.experts = {product, product},
                          .routes = {.tokens = most_pairs(o, &c->moe) / o->ep_size,
                                     .k = 1,
                                     .experts = ceil_div(c->moe.experts, o->ep_size)}};
    calls.experts[0].in = c->width;
    calls.experts[0].out = 2 * c->moe.width;
    calls.experts[1].in = c->moe.width;
    calls.experts[1].out = c->width;
    for (int64_t i = c->layers - 1; i >= 0 && calls.n_attentions == 0; i--) {
        const DecoderLayer *l = &n->decoder.layers[i];
        if (!l->has_deltanet) calls.attentions[calls.n_attentions++] = attention_largest_call(&l->attention);
    }
    if (n->has_vision && n->tower.n_layers && o->capacity.tiles)
        calls.attentions[calls.n_attentions++] =
            attention_largest_call(&n->tower.layers[n->tower.n_layers - 1].attention);
    return calls;
}

void *model_channel(const Model *m, int channel) { return m->networks[0].decoder.exchange.arrays[channel]; }

/* Running */

static Pass pass_of(const Model *m) {
    return (Pass){.backend = m->backend,
                  .stream = m->stream,
                  .type = m->options.type,
                  .options = &m->options,
                  .parameters = m->parameters,
                  .lora = m->lora};
}

void model_start(Model *m, const Backend *backend, Stream *stream) {
    m->backend = backend;
    m->stream = stream;
    Pass pass = pass_of(m);
    for (int i = 0; i < m->options.packs_in_flight; i++) network_upload_tables(&pass, &m->networks[i]);
}

void model_take_pack(Model *m, int pack, const Pack *content, bool training, uint64_t key) {
    pack_prepare(&m->packs[pack], content, m->parameters, &m->options, training, key);
}

void model_set_pair_loss(Model *m, PairLoss loss) { m->options.pair_loss = loss; }

void model_run(Model *m, bool training, int stage, int pack, const void *const *weights, float *const *gradients) {
    const Network *network = model_network(m, pack);
    m->packs[pack].training = training; /* under `scores_first` a pack runs both ways */
    Pass pass = pass_of(m);
    pass.weights = weights;
    pass.gradients = gradients;
    pass.pack = &m->packs[pack];
    pass.input = &network->input;
    pass.output = &network->output;
    pass.inspector = m->options.debug ? &m->inspector : NULL;
    program_run(program_of(m, training), stage, &pass, network);
}

bool model_has_labels(const Model *m, int pack) { return range_size(m->packs[pack].own_labels) > 0; }

void model_spoil_pack(Model *m, int pack) { m->packs[pack].spoiled = true; }

const char *model_first_nonfinite(const Model *m) {
    return m->inspector.first_nonfinite.text[0] ? m->inspector.first_nonfinite.text : NULL;
}

/* Results */

/* Backward is one product for the input's gradient, and one for the weight's if that is trained. */
static double products(bool has_backward, bool trained) {
    if (!has_backward) return 1;
    return trained ? 3 : 2;
}

static double flops_of(const Model *m, const HostPack *pack) {
    const Network *n = &m->networks[0];
    const ParameterOptions *o = &m->parameters->options;
    Costs costs = model_costs(m->parameters->config, o->image_size, o->vision_layers);
    double decoder = costs.row * (double)pack->all_rows;
    for (int i = 0; i < pack->n_sequences; i++) {
        double rows = pack->input.starts[i + 1] - pack->input.starts[i];
        double near = fmin(rows, (double)m->parameters->config->text.window);
        decoder += costs.pair * rows * rows / 2 + costs.near_pair * near * (rows - near / 2);
    }
    const DecoderLayer *top = &n->decoder.layers[n->decoder.config->layers - 1];
    return decoder * products(top->has_backward, is_trained(m->parameters, attention_param(top))) +
           costs.label * (double)pack->n_labels * products(true, is_trained(m->parameters, n->head.lm_head.weight)) +
           (costs.tile * (double)(pack->kept_tiles ? 0 : pack->all_tiles) + costs.tile_pair * pack->tile_pairs) *
               products(n->tower.has_backward,
                        n->has_vision && is_trained(m->parameters, n->patches.projection.weight));
}

static void count_correct(const HostPack *pack, const ModelOptions *o, PackResult *result) {
    for (int sequence = 0; sequence < pack->n_sequences; sequence += sequences_per_sample(o)) {
        int64_t first = pack->input.first_label[sequence], end = pack->input.first_label[sequence + 1], correct = 0;
        result->labels += end - first;
        for (int64_t i = first; i < end; i++)
            if (pack->output.predictions[i] == pack->input.labels[i]) correct++;
        result->correct_labels += correct;
        if (correct == end - first) result->exact_samples++;
    }
}

PackResult model_result(const Model *m, int place) {
    const HostPack *pack = &m->packs[place];
    const TextConfig *text = &m->parameters->config->text;
    PackResult result = {
        .weight = pack->weight, .flops = flops_of(m, pack), .rows = pack->all_rows, .samples = pack->n_samples};
    for (int sample = 0; sample < pack->n_samples; sample++) {
        double loss;
        model_sample(m, place, sample, &loss);
        result.loss += loss;
    }
    if (text->moe.layers && pack->all_rows) {
        result.expert_load = router_imbalance(pack, text);
        if (pack->training && m->options.aux_loss_coef > 0)
            result.aux_loss = router_aux_loss(pack, &text->moe, m->options.aux_loss_coef);
    }
    if (!pack->training) count_correct(pack, &m->options, &result);
    result.finite = isfinite(result.loss + result.aux_loss + *pack->output.gradient_squares);
    return result;
}

const PackedSample *model_sample(const Model *m, int place, int sample, double *loss) {
    const HostPack *pack = &m->packs[place];
    PairScore score;
    *loss = m->options.pairs ? model_pair(m, place, sample, &score).loss : 0;
    const int32_t *first_label = pack->input.first_label;
    for (int64_t i = first_label[sample]; !m->options.pairs && i < first_label[sample + 1]; i++)
        *loss += (double)pack->input.label_weights[i] * pack->output.losses[i];
    return &pack->samples[sample];
}

PairOutcome model_pair(const Model *m, int place, int pair, PairScore *score) {
    const HostPack *pack = &m->packs[place];
    PairWeightsArgs pairs = pack_pairs(pack, &pack->input, &pack->output, &m->options);
    *score = pair_score(&pairs, pair);
    return pair_loss(&pairs.loss, *score);
}

const float *model_expert_rows(const Model *m, int pack, int layer) {
    return m->packs[pack].output.load + layer * 2 * m->parameters->config->text.moe.experts;
}

const int32_t *model_predictions(const Model *m, int pack) { return m->packs[pack].output.predictions; }
