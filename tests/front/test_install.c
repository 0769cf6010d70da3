/* The installed program, run outside the checkout. `make check-install` also builds it from the source archive. */
#include "base/version.h"
#include "tests/support/training.h"

static void install_and_train(const char *make) {
    const char *stage = fresh_path("stage"), *elsewhere = fresh_path("elsewhere");
    run(0, "%s install DESTDIR=%s PREFIX=/opt/ml", make, stage);
    run(0, "mkdir %s && cp -r " FIXTURE " %s", elsewhere, elsewhere);
    const char *program = string("%s/opt/ml/bin/lockstep", stage), *output = string("%s/out", elsewhere);
    Error err;
    uint64_t checksum;
    assert_ok(file_checksum(program, &checksum, &err), err);
    assert_string_equal(run(0, "%s --version", program).out,
                        string("lockstep " LOCKSTEP_VERSION " (build %s)\n", hex(checksum).text));
    run(0,
        "cd %s && %s %s train fixture/flags.json --device cpu "
        "--per_device_train_batch_size 3 --output_dir out --dump_grads %s",
        elsewhere, launcher(2), program, gradients_of(output));
    assert_matches_fixture(output);
    run(0, "%s uninstall DESTDIR=%s PREFIX=/opt/ml", make, stage);
    assert_string_equal(run(0, "find %s -type f", stage).out, "");
}

/* `-o all` takes the build as it is, whatever options it was made with. */
static void from_the_checkout(void **state) {
    (void)state;
    install_and_train(string("MAKEFLAGS= make -o all BUILD=%s", built("")));
}

static void from_the_archive(void **state) {
    (void)state;
    const char *source = fresh_path("source");
    run(0, "mkdir %s && tar -xzf %s -C %s --strip-components 1", source, getenv("LOCKSTEP_ARCHIVE"), source);
    install_and_train(string("MAKEFLAGS= make -C %s -j2 CUDA=0 CFLAGS=-O1", source));
}

int main(void) {
    const struct CMUnitTest checkout[] = {cmocka_unit_test(from_the_checkout)},
                            archive[] = {cmocka_unit_test(from_the_archive)};
    return getenv("LOCKSTEP_ARCHIVE") ? cmocka_run_group_tests(archive, NULL, NULL)
                                      : cmocka_run_group_tests(checkout, NULL, NULL);
}
