/* Seeded properties of the compiler and the verifier, over random models and options. */
#include "base/random.h"
#include "dist/verify.h"
#include "model/families/families.h"
#include "tests/support/support.h"
#include "train/memory.h"

enum { JOBS = 150, MAX_RANKS = 12 };

typedef struct {
    Config config;
    Parameters parameters;
    Network network;
    Settings settings;
    Memory memory;
    Plan plan;
} Subject;

static uint64_t seed, draws;
static int below(int64_t bound) { return (int)random_below(seed, draws++, bound); }

static int divisor_of(int n, int most) {
    int d = 1 + below(n);
    while (n % d || d > most) d--;
    return d;
}

/* Half have InternVL's kind of tower and connector, and half SmolVLM's. */
static void random_config(Config *c) {
    Error err;
    Config *fixture = config_read("tests/fixture/model", &err);
    assert_ok(fixture, err);
    *c = *fixture;
    config_free(fixture);
    static TowerNames tower;
    static ConnectorNames connector;
    tower = *c->vision.names;
    tower.final_norm = "norm";
    connector = *c->connector.names;
    connector.linear = "linear";
    c->vision.names = &tower;
    c->connector.names = &connector;
    c->vision.layers = below(4);
    c->vision.attention.qk_norm = below(2) ? QK_NORM_ALL_HEADS : QK_NORM_NONE;
    c->vision.final_norm = below(2);
    c->connector.is_mlp = !c->vision.final_norm;
    c->text.layers = 1 + below(4);
    c->text.vocabulary = 100 + below(900);
    c->text.tied = below(2);
    c->text.attention.heads = 12;
    c->text.attention.kv_heads = 1 + below(4);
    c->text.moe.experts = 2 + below(7);
    c->text.moe.layers = 0;
    for (int l = 0; l < c->text.layers; l++) {
        c->text.layer[l].has_experts = below(3);
        if (c->text.layer[l].has_experts) c->text.moe.layers++;
    }
}

static void random_model(Subject *s) {
    static char *const all[] = {"all-linear"};
    random_config(&s->config);
    ParameterOptions options = {.image_size = 56,
                                .vision_layers = below(s->config.vision.layers + 1),
                                .train_patches = below(2),
                                .train_connector = below(2),
                                .train_text = below(2),
                                .train_head = true,
                                .train_adapters = true,
                                .trained_vision_layers = below(4),
                                .lora = {.size[PART_TOWER] = {below(3) / 2 * 4, 2},
                                         .size[PART_TEXT] = {below(3) / 2 * 4, 2},
                                         .dropout = below(2) * 0.1,
                                         .targets = all,
                                         .n_targets = 1}};
    s->network = network_declare(&s->parameters, &s->config, &options);
}

static void open_subject(Subject *s, int number) {
    seed = random_key(2026, number);
    draws = 0;
    random_model(s);
    int ranks = 1 + below(MAX_RANKS), ep_size = divisor_of(ranks, (int)s->config.text.moe.experts),
        packs = 1 + below(4), offload = below(4);
    Type type = below(2) ? TYPE_F32 : TYPE_BF16;
    s->settings.plan = (PlanOptions){.ranks = ranks,
                                     .ranks_per_node = divisor_of(ranks, ranks),
                                     .zero_stage = below(4),
                                     .ep_size = ep_size,
                                     .packs_per_step = packs,
                                     .packs_per_gather = 1 + below(packs),
                                     .offload_optimizer = offload >= 2,
                                     .offload_weights = offload == 3,
                                     .type = type,
                                     .staging_bytes = 4096,
                                     .vote_bytes = 8};
    s->settings.model = (ModelOptions){.type = type,
                                       .capacity = {.rows = 64, .tiles = 4, .samples = 4, .longest = 64},
                                       .training = true,
                                       .recompute_layers = below(4),
                                       .chunk_rows = 32,
                                       .packs_per_step = packs,
                                       .ep_size = ep_size,
                                       .expert_slices = 1 + below(MAX_SLICES)};
    s->settings.model.sp_size = divisor_of(ranks, ranks);
    if (!heads_divide(&s->config.text, s->settings.model.sp_size)) s->settings.model.sp_size = 1;
    s->memory = memory_measure(&s->network, &s->settings, 0);
    s->plan = plan_step(model_outline(s->memory.model, true), &s->settings.plan);
}

static void close_subject(Subject *s) {
    plan_free(&s->plan);
    memory_free(&s->memory);
    network_free(&s->network);
    parameters_free(&s->parameters);
}

#define EACH_SUBJECT(s) for (int n = 0; n < JOBS && (open_subject(&(s), n), true); close_subject(&(s)), n++)

static void assert_sound(Plan plan, int ranks) {
    Error err;
    assert_ok(plan_verify(&plan, ranks, &err), err);
    plan_free(&plan);
}

static void every_compiled_plan_verifies(void **state) {
    (void)state;
    Subject s;
    EACH_SUBJECT(s) {
        const PlanOptions *o = &s.settings.plan;
        const Outline *outline = model_outline(s.memory.model, true);
        int buffers[] = {0, outline->n_buffers - 1};
        assert_sound(plan_step(outline, o), o->ranks);
        assert_sound(plan_step(model_outline(s.memory.model, false), o), o->ranks);
        assert_sound(plan_update(outline, o), o->ranks);
        assert_sound(plan_load(outline, true), o->ranks);
        assert_sound(
            plan_save(outline, o, (PlannedFile[]){{buffers, 2, FIELD_WEIGHTS}, {buffers, 1, FIELD_WEIGHTS}}, 2),
            o->ranks);
    }
}

static void the_plan_and_the_memory_are_the_same_from_every_rank(void **state) {
    (void)state;
    Subject s;
    EACH_SUBJECT(s) {
        int rank = s.settings.plan.ranks - 1;
        s.settings.model.ep_rank = rank % s.settings.plan.ep_size;
        s.settings.model.sp_rank = rank % s.settings.model.sp_size;
        Memory other = memory_measure(&s.network, &s.settings, rank);
        Plan plan = plan_step(model_outline(other.model, true), &s.settings.plan);
        assert_int_equal(plan_hash(0, &plan), plan_hash(0, &s.plan));
        assert_int_equal(other.device.peak, s.memory.device.peak);
        plan_free(&plan);
        memory_free(&other);
    }
}

static void shards_cover_each_buffer_exactly_once(void **state) {
    (void)state;
    Subject s;
    EACH_SUBJECT(s) {
        const PlanOptions *o = &s.settings.plan;
        for (const Buffer *b = s.parameters.buffers; b < s.parameters.buffers + s.parameters.n_buffers; b++) {
            int64_t covered = 0;
            for (int rank = 0; rank < o->ranks; rank++) {
                Range shard = shard_range(b, o, rank);
                covered += range_size(range_overlap(shard, (Range){0, b->size}));
                assert_true(range_size(held_range(b, o, rank)) <= held_elements(placement_of(b, o)));
                for (int other = 0; other < rank; other++)
                    assert_int_equal(range_size(range_overlap(shard, shard_range(b, o, other))), 0);
            }
            assert_int_equal(covered, b->size);
        }
    }
}

static Plan copy_of(const Plan *plan) {
    Plan copy = *plan;
    copy.ops = memcpy(NEW(Op, plan->n_ops), plan->ops, plan->n_ops * sizeof(Op));
    return copy;
}

/* A random operation that `wanted` accepts, or -1. */
static int pick(const Plan *plan, bool (*wanted)(const Op *)) {
    for (int i = 0, start = below(plan->n_ops); i < plan->n_ops; i++)
        if (wanted(&plan->ops[(start + i) % plan->n_ops])) return (start + i) % plan->n_ops;
    return -1;
}

/* It keeps its place in the order and its waits, so that only the check under test can notice. */
static void drop(Op *op) {
    op->kind = OP_BEGIN;
    op->group = (Group){1, 1};
    op->n_accesses = 0;
}

static bool mutate(Plan *view, int kind) {
    int at = pick(view, is_collective), next = at + 1;
    Op *op = &view->ops[at];
    if (kind == 0) op->group = (Group){1, 1};
    if (kind == 1) op->count++;
    if (kind == 2) op->unit = "another tensor";
    if (kind == 3) op->type = op->type == TYPE_F32 ? TYPE_BF16 : TYPE_F32;
    if (kind == 4) op->group.stride++;
    if (kind != 5) return true;
    while (next < view->n_ops && !is_collective(&view->ops[next])) next++;
    if (next == view->n_ops || strcmp(op_describe(op).text, op_describe(&view->ops[next]).text) == 0) return false;
    Op first = *op;
    *op = view->ops[next];
    view->ops[next] = first;
    return true;
}

static void one_rank_that_drops_resizes_relabels_or_swaps_is_caught(void **state) {
    (void)state;
    int caught = 0;
    Subject s;
    EACH_SUBJECT(s) {
        int ranks = s.settings.plan.ranks, stops[MAX_RANKS];
        for (int kind = 0; ranks > 1 && kind < 6; kind++) {
            Plan odd = copy_of(&s.plan);
            const Plan *views[MAX_RANKS];
            for (int rank = 0; rank < ranks; rank++) views[rank] = &s.plan;
            views[below(ranks)] = &odd;
            Error err;
            if (mutate(&odd, kind)) {
                assert_false(plans_verify(views, ranks, &err));
                assert_false(plans_meet(views, ranks, MATCH_IDENTITY, stops));
                if (kind == 2)
                    assert_true(plans_meet(views, ranks, MATCH_SHAPE, stops)); /* as NCCL would let it pass */
                caught++;
            }
            plan_free(&odd);
        }
    }
    assert_true(caught > 4 * JOBS);
}

static bool waits(const Op *op) { return op->wait >= 0; }
static bool moves_a_slot(const Op *op) {
    return op->stream == ON_TRANSFER && op->kind != OP_UPDATE && op->field == FIELD_WEIGHTS;
}

/* All ranks agree here, so only the check of buffers and streams can object. */
static void a_lost_wait_or_transfer_is_caught_on_all_ranks_alike(void **state) {
    (void)state;
    int caught = 0;
    Subject s;
    EACH_SUBJECT(s) {
        for (int trial = 0; trial < 9; trial++) {
            Plan odd = copy_of(&s.plan);
            int at = pick(&odd, trial % 3 ? waits : moves_a_slot);
            Error err;
            if (at >= 0 && trial % 3 == 0) drop(&odd.ops[at]);
            if (at >= 0 && trial % 3 == 1) odd.ops[at].wait = -1;
            if (at >= 0 && trial % 3 == 2) odd.ops[at].wait = at + 1; /* for something later: a cycle */
            if (at >= 0 && plan_verify(&odd, s.settings.plan.ranks, &err))
                fail_msg("job %d: operation %d, trial %d", n, at, trial);
            caught += at >= 0;
            plan_free(&odd);
        }
    }
    assert_true(caught > 7 * JOBS);
}

/* Each pair's collectives match, but rank 0 waits for 1, 1 for 3, 3 for 2 and 2 for 0. */
static void a_cycle_across_groups_is_caught(void **state) {
    (void)state;
    Plan rows_first = {0}, columns_first = {0};
    for (int i = 0; i < 2; i++) {
        plan_add(
            &rows_first,
            (Op){.kind = OP_HOST_ALL_GATHER, .stream = ON_HOST, .group = {2, 1 + i}, .unit = "x", .type = TYPE_BYTE});
        plan_add(
            &columns_first,
            (Op){.kind = OP_HOST_ALL_GATHER, .stream = ON_HOST, .group = {2, 2 - i}, .unit = "x", .type = TYPE_BYTE});
    }
    Error err;
    assert_false(plans_verify((const Plan *[]){&rows_first, &columns_first, &columns_first, &rows_first}, 4, &err));
    assert_contains(err.text, "rank 0 waits in collective 1");
    assert_ok(plan_verify(&rows_first, 4, &err), err);
    plan_free(&rows_first);
    plan_free(&columns_first);
}

static void frozen_buffers_never_reduce_and_nodes_get_each_byte_once(void **state) {
    (void)state;
    int two_level = 0;
    Subject s;
    EACH_SUBJECT(s) {
        const PlanOptions *o = &s.settings.plan;
        for (const Op *op = s.plan.ops; op < s.plan.ops + s.plan.n_ops; op++) {
            if (op->kind != OP_REDUCE_SCATTER && op->kind != OP_ALL_GATHER) continue;
            const Buffer *buffer = &s.parameters.buffers[op->subject];
            assert_true(op->kind == OP_ALL_GATHER || buffer->trained);
            if (o->ranks_per_node % (buffer->experts ? o->ep_size : 1)) continue;
            for (int rank = 0; rank < o->ranks; rank++) {
                int in_node[MAX_RANKS] = {0}, nodes = 0;
                for (int i = 0; i < op->group.size; i++)
                    nodes += in_node[group_rank(op->group, rank, i) / o->ranks_per_node]++ == 0;
                assert_true(nodes == 1 || nodes == op->group.size);
                two_level += nodes > 1 && o->ranks_per_node > 1;
            }
        }
    }
    assert_true(two_level > 0);
}

/* A gather is in the plan a whole visit before the stage that waits for it. */
static void gathers_are_issued_ahead_of_other_compute(void **state) {
    (void)state;
    Subject s;
    EACH_SUBJECT(s) {
        int exposed = 0;
        for (int at = 0; at < s.plan.n_ops; at++) {
            const Op *op = &s.plan.ops[at];
            if (op->stream != ON_COMPUTE || op->wait < 0 || s.plan.ops[op->wait].kind != OP_ALL_GATHER ||
                op->kind == OP_GRADIENT_NORM)
                continue;
            int between = 0;
            for (int i = op->wait; i < at; i++) between += s.plan.ops[i].stream == ON_COMPUTE;
            exposed += between == 0;
        }
        assert_int_equal(exposed, 0);
    }
}

static bool is_exchange(const Op *op) { return op->channel != NULL; }

/* Moves a stage that takes over the scratch to just after an exchange, where the channel is still in use. */
static void a_stage_that_would_overwrite_a_channel_is_caught(void **state) {
    (void)state;
    int caught = 0;
    Subject s;
    EACH_SUBJECT(s) {
        int exchange = pick(&s.plan, is_exchange), input = 0;
        if (exchange < 0) continue;
        while (s.plan.ops[input].kind != OP_FORWARD) input++;
        Plan odd = copy_of(&s.plan);
        odd.n_ops = exchange + 2;
        odd.ops[exchange].signals = true;
        odd.ops[exchange + 1] = s.plan.ops[input];
        for (int waits = 0; waits < 2; waits++) {
            Error err;
            odd.ops[exchange + 1].wait = waits ? exchange : -1;
            assert_false(plan_verify(&odd, s.settings.plan.ranks, &err));
            assert_contains(err.text, string("operation %d (forward input, pack 0)", exchange + 1));
        }
        caught++;
        plan_free(&odd);
    }
    assert_true(caught > JOBS / 10);
}

/* Whether an operation of one stream is sure to end before one of the other starts. */
static bool precedes(const Plan *plan, int first, int second) {
    for (int at = first + 1; at <= second; at++) {
        const Op *op = &plan->ops[at];
        if (op->stream == plan->ops[second].stream && op->wait >= first) return true;
    }
    return false;
}

static void exposed_bytes_are_those_with_no_stage_beside_them(void **state) {
    (void)state;
    Subject s;
    EACH_SUBJECT(s) {
        int64_t exposed = 0;
        for (int at = 0; at < s.plan.n_ops; at++) {
            const Op *op = &s.plan.ops[at];
            bool is_hidden = false;
            for (int other = 0; other < s.plan.n_ops && op->stream == ON_TRANSFER && !is_hidden; other++) {
                OpKind kind = s.plan.ops[other].kind;
                if (kind != OP_FORWARD && kind != OP_BACKWARD) continue;
                is_hidden = !precedes(&s.plan, at, other) && !precedes(&s.plan, other, at);
            }
            if (!is_hidden) exposed += op->count * type_bytes(op->type) * (op->group.size - 1);
        }
        assert_int_equal(plan_exposed_bytes(&s.plan), exposed);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_compiled_plan_verifies),
        cmocka_unit_test(the_plan_and_the_memory_are_the_same_from_every_rank),
        cmocka_unit_test(shards_cover_each_buffer_exactly_once),
        cmocka_unit_test(one_rank_that_drops_resizes_relabels_or_swaps_is_caught),
        cmocka_unit_test(a_lost_wait_or_transfer_is_caught_on_all_ranks_alike),
        cmocka_unit_test(a_cycle_across_groups_is_caught),
        cmocka_unit_test(frozen_buffers_never_reduce_and_nodes_get_each_byte_once),
        cmocka_unit_test(gathers_are_issued_ahead_of_other_compute),
        cmocka_unit_test(a_stage_that_would_overwrite_a_channel_is_caught),
        cmocka_unit_test(exposed_bytes_are_those_with_no_stage_beside_them),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
