/* libFuzzer's entry points. FUZZ_TARGET names the target, and its seeds are added to the corpus, the last argument.
 * Without it, the targets are listed. */
#include <stdio.h>

#include "tests/data/fixtures.h"
#include "tests/fuzz/targets.h"

static const Target *target = TARGETS;

int LLVMFuzzerInitialize(const int *argc, char ***argv) {
    const char *name = getenv("FUZZ_TARGET");
    for (; target->name && (!name || strcmp(target->name, name) != 0); target++)
        if (!name) puts(target->name);
    if (!target->name) exit(name ? EXIT_BAD_INPUT : 0);
    Text seeds[MOST_SEEDS] = {0};
    target->seed(seeds);
    const char *corpus = (*argv)[*argc - 1];
    for (int i = 0; seeds[i].data && path_is_folder(corpus); i++)
        write_bytes(string("%s/seed-%d", corpus, i), seeds[i]);
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    target->run((Text){.data = (char *)bytes, .size = size});
    return 0;
}
