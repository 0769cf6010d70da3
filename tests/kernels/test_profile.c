/* The profile counts each launch and the products' real rows, and changes no result. */
#include "tests/support/support.h"

#include "kernels/profile.h"

/* A slow first step and two more, each followed by work that is no part of it. */
static int print_profile(void) {
    const Backend *backend = profile_wrap(cpu_backend(1, 1));
    static float x[1000 * 10], weight[2 * 50 * 10], y[1000 * 50];
    x[0] = 3;
    weight[0] = 5;
    Routes routes = {.offsets = (int32_t[]){0, 300, 600}, .experts = 2, .first = 100};
    LinearArgs plain = {
        .type = TYPE_F32, .y = y, .x = x, .weight = weight, .rows = 1000, .in = 10, .out = 50, .scale = 1};
    LinearArgs grouped = plain;
    grouped.routes = &routes;
    grouped.expert_stride = 500;
    for (int step = 0; step < 3; step++) {
        profile_begin_step();
        backend->linear(&plain, NULL);
        backend->linear(&grouped, NULL);
        profile_add("data wait", step ? 0.25e-3 : 1);
        profile_end_step(step ? 0.5e-3 : 2);
        backend->fill(y + 1, 0, sizeof *y, NULL);
    }
    profile_print();
    return y[0] != 15;
}

static void counts_launches_and_flops(__attribute__((unused)) void **state) {
    const char *table = run(0, "%s print", built("tests/kernels/test_profile")).out;
    assert_contains(table, "\nlinear ");
    assert_contains(table, "\ngrouped linear ");
    assert_null(strstr(table, "fill"));
    assert_contains(table, "\ndata wait                          0.25   50.0%         0\n");
    assert_contains(table, "\nwhole step                         0.50  100.0%         2       3.0\n"); /* 1,500 rows */
}

int main(int argc, __attribute__((unused)) char **argv) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(counts_launches_and_flops)};
    return argc > 1 ? print_profile() : cmocka_run_group_tests(tests, NULL, NULL);
}
