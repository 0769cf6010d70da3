#include "train/memory.h"

#include <stdlib.h>

#include "dist/links.h"
#include "train/step.h"

static const int64_t SPARE_BYTES = 1 << 30; /* of a large GPU, since the reserve is an estimate */
static const int64_t ENOUGH_ROWS = 1 << 16; /* per gather: with so many, compute already hides the transfer */

/* More slices hide more of the exchanges, but leave each expert fewer rows for a product. */
static int expert_slices(const Options *o, int64_t rows) {
    enum { FEWEST_ROWS_PER_SLICE = 1024 };
    int64_t slices = o->expert_slices ? o->expert_slices : min64(rows / FEWEST_ROWS_PER_SLICE, MAX_SLICES);
    return o->expert_parallel_size == 1 ? 1 : (int)max64(1, min64(slices, rows));
}

Settings settings_from(const Options *o, Capacity capacity, World world, bool on_gpu, bool training) {
    static const double length_powers[] = {[REDUCE_TOKEN] = 0, [REDUCE_SQUARE] = 0.5, [REDUCE_SAMPLE] = 1};
    const TextConfig *text = &o->config->text;
    Type type = o->bf16 ? TYPE_BF16 : TYPE_F32;
    int packs = (int)options_packs_per_step(o), ep_size = (int)o->expert_parallel_size;
    int sp_size = (int)o->sequence_parallel_size;
    int64_t usual_chunk = on_gpu ? 16384 : 4096;
    Settings s = {
        .model = {.type = type,
                  .capacity = capacity,
                  .transposed_shuffle = strcmp(o->ps_version, "v1") == 0,
                  .drop_path_rate = o->drop_path_rate,
                  .aux_loss_coef = o->router_aux_loss_coef < 0 ? text->moe.aux_loss_coef : o->router_aux_loss_coef,
                  .length_power = length_powers[o->loss_reduction],
                  .pairs = o->data.pairs,
                  .pair_loss = o->pair_loss,
                  .scores_first = training && o->pair_loss.weights[TERM_BCO_PAIR] > 0,
                  .training = training,
                  .recompute_layers = min64(o->recompute_layers, max64(text->layers, o->vision_layers)),
                  .kept_attention_layers = o->recompute_layers < 0 ? -1 : 0,
                  .chunk_rows = o->chunk_rows ? o->chunk_rows : usual_chunk,
                  .packs_per_step = packs,
                  .ep_size = ep_size,
                  .ep_rank = world.rank % ep_size,
                  .expert_slices = expert_slices(o, ceil_div(capacity.rows, sp_size)),
                  .sp_size = sp_size,
                  .sp_rank = world.rank % sp_size,
                  .on_gpu = on_gpu,
                  .debug = o->debug},
        .plan = {.ranks = world.ranks,
                 .ranks_per_node = (int)o->ranks_per_node,
                 .zero_stage = (int)o->zero_stage,
                 .ep_size = ep_size,
                 .packs_per_step = packs,
                 .packs_per_gather = (int)min64(o->packs_per_gather, packs),
                 .offload_optimizer = on_gpu && o->offload != OFFLOAD_NONE,
                 .offload_weights = on_gpu && o->offload == OFFLOAD_ALL,
                 .type = type,
                 .vote_bytes = sizeof(Vote),
                 .nccl_channels = (int)o->nccl_channels},
        .may_widen_window =
            on_gpu && !o->chunk_rows && ep_size == 1 && capacity.rows * text->moe.top_k > 2 * usual_chunk,
        .wants_workspace = on_gpu && training && o->bf16 && o->fast[FAST_ATTENTION_BACKWARD] == FAST_ON,
        .reserve_takes_room = on_gpu && !o->memory_limit,
    };
    s.plan.staging_bytes = max64(s.model.chunk_rows * (on_gpu ? 4096 : 1024), 256 * (int64_t)world.ranks);
    s.model.pair_loss.length_power = s.model.length_power;
    memcpy(s.model.mean, o->data.image.mean, sizeof s.model.mean);
    memcpy(s.model.std, o->data.image.std, sizeof s.model.std);
    return s;
}

void memory_lay_out(Memory *m, void *device_block) {
    m->device = (Arena){.block = device_block};
    m->pinned = (Arena){.pieces = m->pinned.pieces};
    engine_lay_out(m->engine, &m->device, &m->pinned);
    model_lay_out(m->model, &m->device, &m->pinned);
    for (int c = 0; c < MAX_CHANNELS; c++) m->engine->regions[channel_region(c)] = model_channel(m->model, c);
}

Memory memory_measure(const Network *n, const Settings *s, int rank) {
    ModelOptions options = s->model;
    options.packs_in_flight = s->plan.packs_per_gather;
    Memory m = {.model = model_create(n, &options), .pinned.pieces = NEW(Pieces, 1)};
    m.pinned.pieces->enough_bytes = s->plan.staging_bytes;
    m.engine = engine_create(model_outline(m.model, options.training), &s->plan, rank);
    memory_lay_out(&m, NULL);
    return m;
}

void memory_free(Memory *m) {
    engine_destroy(m->engine);
    model_destroy(m->model);
    if (m->pinned.pieces) free(m->pinned.pieces->at);
    free(m->pinned.pieces);
}

int64_t memory_bytes(const Memory *m, const Settings *s) {
    return m->device.peak + (s->model.on_gpu ? 2 * (int64_t)CUDA_STREAM_BYTES : m->pinned.peak);
}

int64_t memory_reserved(const Memory *m, const Settings *s) {
    if (!s->model.on_gpu) return 0;
    Links links = links_of_step(m->engine->outline, &s->plan);
    return CUDA_RESERVED_BYTES + links_reserved_bytes(&links, s->plan.ranks_per_node);
}

int64_t memory_room(const Options *o, int64_t total, bool on_gpu, int local_ranks) {
    if (o->memory_limit) return o->memory_limit;
    return on_gpu ? total - min64(SPARE_BYTES, total / 64) : total / 5 * 4 / local_ranks;
}

int64_t memory_limit(const Network *n, const Settings *s, int64_t room) {
    if (!s->reserve_takes_room) return room;
    Memory m = memory_measure(n, s, 0);
    int64_t limit = max64(0, room - memory_reserved(&m, s));
    memory_free(&m);
    return limit;
}

int64_t memory_needed(const Network *n, const Settings *s) {
    Memory m = memory_measure(n, s, 0);
    int64_t bytes = memory_bytes(&m, s);
    memory_free(&m);
    return bytes;
}

int64_t most_recomputed_layers(const Network *n) { return max64(n->decoder.config->layers, n->tower.n_layers); }

/* Takes the proposed settings in place of *s, if they fit. */
static bool adopt(const Network *n, Settings *s, const Settings *proposed, int64_t limit) {
    if (memory_needed(n, proposed) > limit) return false;
    *s = *proposed;
    return true;
}

/* Running several packs through a layer while it is gathered divides the traffic, if there is any. */
static void raise_packs_per_gather(const Network *n, Settings *s, int64_t limit) {
    bool has_traffic = s->plan.ranks > 1 ? s->plan.zero_stage >= 2 : s->plan.offload_weights;
    if (!has_traffic) return;
    int64_t rows = max64(s->model.capacity.rows / s->model.sp_size, 1);
    int64_t most = min64(s->plan.packs_per_step, ceil_div(ENOUGH_ROWS, rows));
    while (s->plan.packs_per_gather < most) {
        Settings more = *s;
        more.plan.packs_per_gather++;
        if (!adopt(n, s, &more, limit)) return;
    }
}

static void add_workspace(const Network *n, Settings *s, int64_t limit) {
    Settings more = *s;
    more.model.cudnn_workspace = true;
    adopt(n, s, &more, limit);
}

/* With one window, the experts' results are combined once, and no sum in fp32 passes from one window to the next. */
static void widen_window(const Network *n, Settings *s, int64_t limit) {
    Settings wider = *s;
    wider.model.one_expert_window = true;
    adopt(n, s, &wider, limit);
}

static void keep_attention(const Network *n, Settings *s, int64_t limit) {
    while (s->model.kept_attention_layers < min64(n->decoder.config->layers, s->model.recompute_layers)) {
        Settings more = *s;
        more.model.kept_attention_layers++;
        if (!adopt(n, s, &more, limit)) return;
    }
}

static void lower_recomputation(const Network *n, Settings *s, int64_t limit) {
    while (s->model.recompute_layers > 0) {
        Settings less = *s;
        less.model.recompute_layers--;
        if (!adopt(n, s, &less, limit)) return;
    }
}

/* It starts from the leanest job. Spare memory goes to packs per gather first, since waiting for weights costs more
 * than recomputing does. Then come cuDNN's workspace; attention's output, which for its size is the dearest part to
 * recompute; one window for the experts; and whole layers. */
bool memory_fit(const Network *n, Settings *s, int64_t room) {
    bool choose_layers = s->model.recompute_layers < 0, choose_packs = s->plan.packs_per_gather == 0;
    bool choose_attention = s->model.kept_attention_layers < 0;
    if (choose_attention) s->model.kept_attention_layers = 0;
    if (choose_layers) s->model.recompute_layers = most_recomputed_layers(n);
    if (choose_packs) s->plan.packs_per_gather = 1;
    int64_t limit = memory_limit(n, s, room);
    if (memory_needed(n, s) > limit) return false;
    if (choose_packs) raise_packs_per_gather(n, s, limit);
    if (s->wants_workspace) add_workspace(n, s, limit);
    if (choose_attention) keep_attention(n, s, limit);
    if (s->may_widen_window) widen_window(n, s, limit);
    if (choose_layers) lower_recomputation(n, s, limit);
    s->model.kept_attention_layers = min64(s->model.kept_attention_layers, s->model.recompute_layers);
    return true;
}
