/* What the CPU back end does besides kernels: threads, memory, BLAS's set-up, and its own exp and erf. */
#include "tests/support/support.h"

#include <cblas.h>
#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/progress.h"
#include "kernels/cpu/product.h"
#include "kernels/cpu/vector.h"
#include "kernels/kernels.h"

#define TEST(name) static void name(__attribute__((unused)) void **state)

/* OpenMP and OpenBLAS read their settings when a program starts, so this program starts itself to report on them. */
static int describe(int local_ranks) {
    const Backend *cpu = cpu_backend(0, local_ranks);
    Listing threads;
    Error err;
    if (!folder_list("/proc/self/task", &threads, &err)) return 1;
    printf("%s; running %d; %s\n", cpu->name, threads.count, openblas_get_corename());
    listing_free(&threads);
    return 0;
}

static const char *described(const char *prefix, int local_ranks) {
    return run(0, "env -u OMP_NUM_THREADS %s %s %d", prefix, built("tests/kernels/test_cpu_backend"), local_ranks).out;
}

static long threads_in(const char *description) { return strtol(description + strlen("CPU, "), NULL, 10); }

TEST(ranks_share_the_cores) {
    long alone = threads_in(described("", 1));
    assert_in_range(alone, 1, sysconf(_SC_NPROCESSORS_ONLN));
    if (alone < 128) assert_int_equal(threads_in(described("", 2)), max64(1, alone / 2));
    assert_contains(described("", 4096), "CPU, 1 thread;");
    assert_contains(described("OMP_NUM_THREADS=3", 2), "CPU, 3 threads;");
    const char *bound = described(string("taskset -c %d", sched_getcpu()), 1);
    assert_contains(bound, alone > 1 ? "CPU, 1 thread (the launcher bound" : "CPU, 1 thread;");
}

TEST(blas_keeps_no_threads_and_no_fallback_kernels) {
    assert_contains(described("", 1), "running 1;");
    assert_null(strstr(described("OPENBLAS_CORETYPE=Prescott", 1), "Prescott"));
}

TEST(the_device_names_its_bf16_instructions) {
    assert_int_equal(strstr(described("", 1), "with bf16 instructions") != NULL, onednn_has_bf16_instructions());
    assert_null(strstr(described("DNNL_MAX_CPU_ISA=AVX512_CORE", 1), "bf16"));
}

TEST(memory_costs_nothing_until_it_is_used) {
    const Backend *cpu = cpu_backend(2, 1);
    enum { BYTES = 64 << 20 };
    static unsigned char resident[BYTES / 4096];
    char *block = cpu->allocate(SPACE_DEVICE, BYTES);
    assert_int_equal(mincore(block, BYTES, resident), 0);
    assert_int_equal(resident[BYTES / 2 / sysconf(_SC_PAGESIZE)] & 1, 0);
    uint64_t ticks = progress_ticks();
    cpu->fill(block, 7, BYTES / 2 - 1, NULL);
    block[BYTES / 2 - 1] = 1;
    block[BYTES - 1] = 1;
    cpu->copy(block + BYTES / 2, block, BYTES / 2 - 1, NULL);
    assert_true(block[BYTES / 2] == 7 && block[BYTES - 2] == 7 && block[BYTES - 1] == 1);
    assert_true(progress_ticks() >= ticks + 16); /* long work shows that it is alive */
    cpu->release(SPACE_DEVICE, block);
}

TEST(exponential_is_within_an_ulp) {
    for (int i = -870000; i <= 880000; i++) {
        float x = (float)i * 1e-4f;
        assert_near(exponential(x) / exp((double)x), 1, 0x1p-23);
    }
    assert_true(exponential(0) == 1 && exponential(-INFINITY) == 0 && exponential(-1e30f) == 0);
    assert_true(isinf(exponential(INFINITY)) && isinf(exponential(90)) && isnan(exponential(NAN)));
}

TEST(normal_cdf_keeps_its_digits_in_the_tail) {
    for (int i = -12 * 4096; i <= 12 * 4096; i++) {
        double x = i / 4096.0;
        assert_near(normal_cdf((float)x, (float)exp(-x * x / 2)) / (erfc(-x / sqrt(2)) / 2), 1, 4 * 0x1p-23);
    }
}

int main(int argc, char **argv) {
    if (argc > 1) return describe((int)strtol(argv[1], NULL, 10));
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(ranks_share_the_cores),
        cmocka_unit_test(blas_keeps_no_threads_and_no_fallback_kernels),
        cmocka_unit_test(the_device_names_its_bf16_instructions),
        cmocka_unit_test(memory_costs_nothing_until_it_is_used),
        cmocka_unit_test(exponential_is_within_an_ulp),
        cmocka_unit_test(normal_cdf_keeps_its_digits_in_the_tail),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
