/* The blocks of a model, joined:
 *
 *     pixels -> patches -> tower -> connector -+
 *                                              +-> decoder -> head -> loss
 *     tokens -> embedding ---------------------+
 *
 * With DeepStack, more connectors lead from layers of the tower to the decoder's lowest.
 * As declared, a network knows only its parameters. A copy is laid out for each pack in flight. */
#pragma once
#include "model/blocks/connector.h"
#include "model/blocks/decoder.h"
#include "model/blocks/embedding.h"
#include "model/blocks/head.h"
#include "model/blocks/patches.h"
#include "model/blocks/position_table.h"
#include "model/blocks/tower.h"

typedef struct {
    const Parameters *parameters;
    bool has_vision; /* and so the next three */
    Patches patches;
    Tower tower;
    Connector connector;
    Connector deepstack[MAX_DEEPSTACK];
    int n_deepstack;
    Embedding embedding;
    Decoder decoder;
    Head head;

    PackInput input;
    PackOutput output;
} Network;

/* Fills in the table of parameters, which the network then borrows. The config is borrowed too. */
Network network_declare(Parameters *parameters, const Config *config, const ParameterOptions *options);
Network network_copy(const Network *network);
void network_free(Network *network);

/* Cuts one pack's arrays from `saved`. Every block's scratch starts at the same place in `scratch`. */
void network_lay_out(Network *network, const ModelOptions *options, Arena *saved, Arena *scratch);
void network_upload_tables(const Pass *p, const Network *network);
