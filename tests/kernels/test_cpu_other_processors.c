/* The cases of the products once more, as other processors compute them. */
#include <stdlib.h>

#include "kernels/cpu/product.h"
#include "tests/kernels/cases.h"

static int run_cases(Instructions used) {
    const Backend *cpu = cpu_backend(1, 1);
    instructions = used;
    setenv("LOCKSTEP_CASES", "*linear", true);
    int failures = run_kernel_cases(cpu);
    setenv("LOCKSTEP_CASES", "*attention", true);
    return failures + run_kernel_cases(cpu);
}

int main(void) {
    products_open();
    Instructions own = instructions;
    int failures = run_cases((Instructions){0});
    if (own.avx512 && own.bf16) failures += run_cases((Instructions){.avx512 = true});
    if (onednn_can_multiply()) failures += run_cases((Instructions){.bf16 = true}); /* emulated, if need be */
    return failures;
}
