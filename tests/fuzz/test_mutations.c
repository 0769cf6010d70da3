/* Every fuzz target on seeded mutations of its sound inputs: the quick, repeatable part of `make fuzz`. */
#include "base/number.h"
#include "base/random.h"
#include "tests/fuzz/targets.h"
#include "tests/support/support.h"

enum { MUTATIONS = 300 };

/* Replaces a short stretch by nothing, by noise, by a telling word or by another stretch; or cuts off the rest. */
static Text mutated(Text seed, uint64_t key) {
    static const char *const words[] = {
        "null", "[]", "{}", "\"", "-1", "0", "1e99", "\\", "\n", "\033", "\xff\xff\xff\x7f"};
    int64_t at = random_below(key, 0, seed.size), end = min64(seed.size, at + random_below(key, 1, 5));
    int64_t from = random_below(key, 2, seed.size), kind = random_below(key, 3, 8);
    const char *word = words[random_below(key, 4, COUNT_OF(words))];
    Text text = {0};
    text_append(&text, seed.data, at);
    if (kind < 3) text_append(&text, &key, end - at);
    if (kind == 3 || kind == 4) text_append(&text, word, strlen(word));
    if (kind == 5) text_append(&text, seed.data + from, min64(seed.size - from, 16));
    if (kind != 6) text_append(&text, seed.data + end, seed.size - end);
    return text;
}

static void survives_mutations(void **state) {
    const Target *target = *state;
    Text seeds[MOST_SEEDS] = {0};
    target->seed(seeds);
    for (int seed = 0; seeds[seed].data; seed++) {
        target->run(seeds[seed]);
        for (int round = 0; round < MUTATIONS; round++) {
            Text input = mutated(seeds[seed], random_key(seed, round));
            target->run(input);
            free(input.data);
        }
    }
}

int main(void) {
    int failed = 0;
    for (const Target *target = TARGETS; target->name; target++) {
        const struct CMUnitTest tests[] = {{target->name, survives_mutations, .initial_state = (void *)target}};
        failed += cmocka_run_group_tests(tests, NULL, NULL);
    }
    return failed;
}
