/* The shapes under configs/models have the parameter counts of the released models. */
#include "tests/support/training.h"

typedef struct {
    const char *name;
    int64_t parameters;
} Release;

static const Release releases[] = {
    {"InternVL2_5-8B", 8075365376},
    {"InternVL3_5-1B", 1060897792},
    {"InternVL3_5-2B", 2348347392},
    {"InternVL3_5-8B", 8528318464},
    {"InternVL3_5-30B-A3B", 30848730112},
    {"InternVL3_5-38B", 38390405504},        /* published as 38.4 billion */
    {"InternVL3_5-241B-A28B", 240699370368}, /* published as 240.7 billion */
    {"Qwen3-VL-30B-A3B", 31070754032},
    {"Qwen3.5-4B", 4539265536}, /* both without the draft head */
    {"Qwen3.6-35B-A3B", 35107181936},
    {"SmolLM2-135M", 134515008},
    {"SmolVLM-256M", 256484928},
    {"Llama-3.2-3B", 3212749824},
    {"Llama-3.1-8B", 8030261248},
    {"gemma-3-1b-it", 999885952},
    {"gemma-3-4b-it", 4300079472},
    {"gemma-3-27b-it", 27432406640},
};

static void each_shape_has_its_parameter_count(void **state) {
    (void)state;
    for (const Release *r = releases; r < releases + COUNT_OF(releases); r++) {
        const char *printed = fresh_path("plan.json");
        run(0,
            "%s plan --model_name_or_path configs/models/%s --device cuda --world_size 64 --bf16 True "
            "--use_packed_ds True --memory_limit 141GB --json > %s",
            lockstep(1), r->name, printed);
        assert_int_equal(json_integer_value(json_member(read_json(printed), "parameters")), r->parameters);
    }
    assert_int_equal(atoi(run(0, "ls configs/models/*/config.json | wc -l").out), COUNT_OF(releases));
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(each_shape_has_its_parameter_count)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
