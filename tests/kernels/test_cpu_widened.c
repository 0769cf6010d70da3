/* The cases of the products once more, as on a processor without bf16 instructions. */
#include <stdlib.h>

#include "tests/kernels/cases.h"

static int run_cases(const char *pattern) {
    setenv("LOCKSTEP_CASES", pattern, true);
    return run_kernel_cases(cpu_backend(1, 1));
}

int main(void) {
    setenv("DNNL_MAX_CPU_ISA", "AVX2", true);
    return run_cases("*linear") + run_cases("*attention");
}
