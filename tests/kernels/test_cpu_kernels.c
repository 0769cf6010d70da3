/* The kernel cases on the CPU. The second pass of each launch has more threads than the first. */
#include "tests/kernels/cases.h"

static void change_threads(int pass) { cpu_backend(pass ? 3 : 1, 1); }

int main(void) {
    before_each_pass(change_threads);
    return run_kernel_cases(cpu_backend(1, 1));
}
