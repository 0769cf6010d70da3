/* Each kind of exchange, from the stage that fills a channel to the one that consumes it, between real ranks. */
#include "tests/support/support.h"

#include "dist/engine.h"
#include "dist/launch/launcher.h"

enum { RANKS = 4, MEMBERS = 2, COUNT = 3, KINDS = 3 };

static World world;
static float arrays[KINDS][2 * MEMBERS][COUNT];
static int wrong, seen;

static float value(int from_rank, int to_member, int i) { return (float)(100 * from_rank + 10 * to_member + i); }

static void fill(void) {
    int own = world.rank % MEMBERS;
    for (int i = 0; i < COUNT; i++) {
        arrays[EXCHANGE_ALL_GATHER][own][i] = value(world.rank, 0, i);
        for (int member = 0; member < MEMBERS; member++) {
            arrays[EXCHANGE_REDUCE_SCATTER][member][i] = value(world.rank, member, i);
            arrays[EXCHANGE_ALL_TO_ALL][member][i] = value(world.rank, member, i);
        }
    }
}

static void consume(void) {
    int own = world.rank % MEMBERS, first = world.rank - own;
    for (int i = 0; i < COUNT; i++) {
        float sum = 0;
        for (int member = 0; member < MEMBERS; member++) {
            wrong += arrays[EXCHANGE_ALL_GATHER][member][i] != value(first + member, 0, i);
            wrong += arrays[EXCHANGE_ALL_TO_ALL][MEMBERS + member][i] != value(first + member, own, i);
            sum += value(first + member, own, i);
        }
        wrong += arrays[EXCHANGE_REDUCE_SCATTER][own][i] != sum;
        seen++;
    }
}

static void run_stage(void *context, const Op *op, const void *const *weights, float *const *gradients) {
    (void)context;
    (void)weights;
    (void)gradients;
    if (op->subject == 0)
        fill();
    else
        consume();
}

static int run_rank(void) {
    Error err;
    if (!launch(&NO_NODE_FLAGS, &err) || !watchdog_start(&world, 60, NULL, &err)) return error_report(&err, 1);
    ChannelSet all = channel_bit(KINDS) - 1;
    Stage stages[] = {{.name = "fill", .fills = all}, {.name = "consume", .continues = true, .consumes = all}};
    Outline outline = {.stages = stages, .n_stages = COUNT_OF(stages)};
    PlanOptions options = {
        .ranks = RANKS, .ep_size = 1, .packs_per_step = 1, .packs_per_gather = 1, .type = TYPE_F32, .vote_bytes = 1};
    options.staging_bytes = 1024;
    static float received[1024 / sizeof(float)];
    Engine *engine = engine_create(&outline, &options, world.rank);
    engine->received = received;
    for (int kind = 0; kind < KINDS; kind++) {
        outline.channels[kind] = (Channel){.exchange = kind, .members = MEMBERS, .type = TYPE_F32, .count = COUNT};
        engine->regions[channel_region(kind)] = arrays[kind];
    }
    engine_open(engine, cpu_backend(1, 1));
    char votes[RANKS] = {0};
    execute_once(plan_step(&outline, &options),
                 &(Run){.world = world, .engine = engine, .outline = &outline, .shared = votes, .stage = run_stage});
    engine_destroy(engine);
    return watchdog_finish(wrong > 0 || seen != COUNT);
}

static void each_member_gets_what_was_sent_to_it(void **state) {
    (void)state;
    run(0, "%s %s rank", launcher(RANKS), built("tests/dist/test_exchanges"));
}

int main(int argc, __attribute__((unused)) char **argv) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(each_member_gets_what_was_sent_to_it)};
    return argc > 1 ? run_rank() : cmocka_run_group_tests(tests, NULL, NULL);
}
