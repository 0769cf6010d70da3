#include "train/output/advice.h"

#include <stdlib.h>

enum { FEWEST_ROWS = 512, MOST_RANKS = 4096 }; /* that are worth suggesting */

typedef struct {
    const Network *network;
    Settings lean; /* the job with every layer recomputed and one pack per gather; each suggestion changes this once */
    int64_t room;
    Text list;
} Advice;

/* Adds "flags (size)" to the list if the job would fit with them. */
static bool suggest_for(Advice *advice, const char *flags, const Network *network, Settings s) {
    int64_t bytes = memory_needed(network, &s);
    bool fits = bytes <= memory_limit(network, &s, advice->room);
    if (fits) text_printf(&advice->list, "\n  %s (%s)", flags, human_bytes(bytes).text);
    return fits;
}

static bool suggest(Advice *advice, const char *flags, Settings s) {
    return suggest_for(advice, flags, advice->network, s);
}

static void suggest_bf16(Advice *advice) {
    Settings s = advice->lean;
    s.model.type = TYPE_BF16;
    s.plan.type = TYPE_BF16;
    suggest(advice, "--bf16 True", s);
}

static void suggest_sharding(Advice *advice) {
    Settings s = advice->lean;
    s.plan.zero_stage = 3;
    suggest(advice, "--zero_stage 3", s);
    s = advice->lean;
    s.plan.ep_size = 1;
    s.model.ep_size = 1;
    s.model.ep_rank = 0;
    suggest(advice, "--expert_parallel_size 1", s);
}

static void suggest_offloading(Advice *advice) {
    Settings s = advice->lean;
    s.plan.offload_optimizer = true;
    if (suggest(advice, "--offload optimizer", s)) return;
    s.plan.offload_weights = true;
    suggest(advice, "--offload all", s);
}

static void suggest_lora(Advice *advice) {
    const Parameters *now = advice->network->parameters;
    ParameterOptions options = {.image_size = now->options.image_size,
                                .vision_layers = now->options.vision_layers,
                                .train_adapters = true,
                                .train_connector = now->options.train_connector,
                                .lora = {.size[PART_TEXT] = {.rank = 16, .scale = 2}, .dropout = 0.05}};
    Parameters parameters;
    Network adapted = network_declare(&parameters, now->config, &options);
    suggest_for(advice, "--use_llm_lora 16 --freeze_backbone True", &adapted, advice->lean);
    network_free(&adapted);
    parameters_free(&parameters);
}

/* The smallest group that fits. */
static bool suggest_sequence_parallelism(Advice *advice, const char *besides, Settings s) {
    for (s.model.sp_size++; s.model.sp_size <= s.plan.ranks; s.model.sp_size++) {
        if (s.plan.ranks % s.model.sp_size || !heads_divide(advice->network->decoder.config, s.model.sp_size)) continue;
        if (suggest(advice, strf("%s--sequence_parallel_size %d", besides, s.model.sp_size).text, s)) return true;
    }
    return false;
}

static void suggest_smaller_packs(Advice *advice) {
    Settings s = advice->lean;
    Capacity *c = &s.model.capacity;
    while (c->rows / 2 >= FEWEST_ROWS) {
        c->rows /= 2;
        c->tiles /= 2;
        c->longest = min64(c->longest, c->rows);
        c->largest_view = min64(c->largest_view, c->tiles);
        Str flags =
            strf("packs of %ld tokens and %ld tiles: --max_packed_tokens and --num_images_expected, or a smaller batch",
                 c->rows, in_tile_units(&advice->network->parameters->config->image, c->tiles));
        if (suggest(advice, flags.text, s)) return;
    }
}

static void suggest_more_ranks(Advice *advice, bool has_groups) {
    Settings s = advice->lean;
    for (s.plan.ranks *= 2; s.plan.ranks <= MOST_RANKS; s.plan.ranks *= 2) {
        if (suggest(advice, strf("%d ranks", s.plan.ranks).text, s)) return;
        if (!has_groups) has_groups = suggest_sequence_parallelism(advice, strf("%d ranks and ", s.plan.ranks).text, s);
    }
}

void advise_on_memory(const Network *network, Settings settings, int64_t room, Error *message) {
    Advice advice = {.network = network, .lean = settings, .room = room};
    advice.lean.model.recompute_layers = most_recomputed_layers(network);
    advice.lean.plan.packs_per_gather = 1;
    if (!suggest(&advice, "--grad_checkpoint True --packs_per_gather 1", advice.lean)) {
        suggest_bf16(&advice);
        suggest_sharding(&advice);
        if (settings.model.on_gpu) suggest_offloading(&advice);
        if (settings.model.training) suggest_lora(&advice);
        bool has_groups = suggest_sequence_parallelism(&advice, "", advice.lean);
        suggest_smaller_packs(&advice);
        suggest_more_ranks(&advice, has_groups);
    }
    Str need = strf("this job needs %s per rank, and --memory_limit is %s",
                    human_bytes(memory_needed(network, &settings)).text,
                    human_bytes(memory_limit(network, &settings, room)).text);
    if (advice.list.size)
        error_set(message, "%s. With full recomputation it would fit with any one of:%s", need.text, advice.list.data);
    else
        error_set(message, "%s. No single setting makes it fit; combine more ranks, LoRA and --offload all", need.text);
    free(advice.list.data);
}
