#include "model/network.h"

#include <stdlib.h>
#include <string.h>

/* Layers above the one that the connector reads get no gradient. Like PyTorch's AdamW, ours must not decay them. */
static void freeze_unused_layers(Parameters *table, const Tower *tower) {
    for (int64_t i = tower->n_layers; i < tower->config->layers; i++) {
        int buffer = buffer_of(table, tower->layers[i].attention.qkv.weight), adapters = table->info[buffer].adapters;
        table->buffers[buffer].trained = false;
        if (adapters >= 0) table->buffers[adapters].trained = false;
    }
}

/* Backward stops at the lowest block that is trained. */
static void find_where_backward_runs(Network *n) {
    const Parameters *table = n->parameters;
    bool is_needed = false;
    if (n->has_vision) {
        is_needed = has_gradient(table, n->patches.projection.weight);
        if (table->position_table) is_needed |= has_gradient(table, table->position_table);
        for (TowerLayer *l = n->tower.layers; l < n->tower.layers + n->tower.n_layers; l++) {
            is_needed |= has_gradient(table, l->attention.qkv.weight);
            l->has_backward = is_needed;
        }
        n->tower.has_backward = is_needed;
        is_needed |= has_gradient(table, connector_param(&n->connector));
        n->connector.has_backward = is_needed;
        for (Connector *c = n->deepstack; c < n->deepstack + n->n_deepstack; c++) {
            c->has_backward = n->tower.has_backward || has_gradient(table, connector_param(c));
            is_needed |= c->has_backward;
        }
    }
    is_needed |= has_gradient(table, n->embedding.table);
    for (DecoderLayer *l = n->decoder.layers; l < n->decoder.layers + n->decoder.config->layers; l++) {
        is_needed |= has_gradient(table, attention_param(l)) || has_gradient(table, feed_forward_param(l));
        l->has_backward = is_needed;
    }
}

Network network_declare(Parameters *table, const Config *config, const ParameterOptions *options) {
    parameters_begin(table, config, options);
    Network n = {.parameters = table, .has_vision = config->vision.layers > 0, .n_deepstack = config->deepstack.count};
    if (n.has_vision) {
        n.patches = patches_declare(table);
        if (config->vision.position_table_side) table->position_table = position_table_declare(table);
        n.tower = tower_declare(table);
        n.connector = connector_declare(table);
        for (int i = 0; i < n.n_deepstack; i++) n.deepstack[i] = deepstack_declare(table, i);
    }
    n.embedding = embedding_declare(table);
    n.decoder = decoder_declare(table);
    n.head = head_declare(table, n.embedding.table);
    parameters_finish(table);
    if (options->train_head) table->buffers[buffer_of(table, n.head.lm_head.weight)].trained = true;
    if (n.has_vision) freeze_unused_layers(table, &n.tower);
    find_where_backward_runs(&n);
    return n;
}

static void *copy_of(const void *array, int64_t count, int64_t size) {
    return count ? memcpy(allocate(count, size), array, count * size) : NULL;
}

Network network_copy(const Network *n) {
    Network copy = *n;
    copy.tower.layers = copy_of(n->tower.layers, n->tower.n_layers, sizeof(TowerLayer));
    copy.decoder.layers = copy_of(n->decoder.layers, n->decoder.config->layers, sizeof(DecoderLayer));
    return copy;
}

void network_free(Network *n) {
    free(n->tower.layers);
    free(n->decoder.layers);
    *n = (Network){0};
}

void network_lay_out(Network *n, const ModelOptions *o, Arena *saved_arena, Arena *scratch_arena) {
    Allocator saved = {saved_arena, FOR_ACTIVATIONS, o->type}, scratch = {scratch_arena, FOR_SCRATCH, o->type};
    n->input = pack_lay_out_input(n->parameters, o, saved_arena);
    n->input.pixels = TAKE(saved, uint8_t, o->capacity.tiles * n->parameters->tile.bytes);
    n->output = pack_lay_out_output(n->parameters, o, saved_arena);

    embedding_lay_out(&n->embedding, o, saved);
    int64_t shared = scratch_arena->used;
    decoder_lay_out(&n->decoder, n->parameters, o, saved, scratch);
    scratch_arena->used = shared;
    head_lay_out(&n->head, o, scratch);
    if (!n->has_vision) return;
    scratch_arena->used = shared;
    patches_lay_out(&n->patches, o, saved, scratch);
    scratch_arena->used = shared;
    tower_lay_out(&n->tower, &n->parameters->config->deepstack, o, saved, scratch);
    scratch_arena->used = shared;
    connector_lay_out(&n->connector, o, saved, scratch);
    for (int i = 0; i < n->n_deepstack; i++) {
        scratch_arena->used = shared;
        connector_lay_out(&n->deepstack[i], o, saved, scratch);
    }
}

void network_upload_tables(const Pass *p, const Network *n) {
    embedding_upload_tables(p, &n->embedding);
    decoder_upload_tables(p, &n->decoder);
    if (!n->has_vision) return;
    patches_upload_tables(p, &n->patches);
    tower_upload_tables(p, &n->tower);
    connector_upload_tables(p, &n->connector);
    for (int i = 0; i < n->n_deepstack; i++) connector_upload_tables(p, &n->deepstack[i]);
}
