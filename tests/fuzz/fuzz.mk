# make fuzz: every parser under libFuzzer, ASan and UBSan. Needs clang. A finding is left in build/fuzz/.
# Options: FUZZ_TARGETS="records image", FUZZ_SECONDS=600 (for each)
FUZZ_SECONDS ?= 30
FUZZ_TARGETS ?= $$($(BUILD)/fuzz/fuzzer)

$(BUILD)/tests/fuzz/test_mutations: $(BUILD)/objects/tests/data/fixtures.o

$(BUILD)/fuzzer: $(addprefix $(BUILD)/objects/tests/,fuzz/libfuzzer.o fuzz/targets.o data/fixtures.o support/support.o) \
        $(BUILD)/liblockstep.a
	@$(CC) $(ALL_CFLAGS) -fsanitize=fuzzer $(LDFLAGS) $^ $(LIBRARY_LIBS) -lcmocka -o $@

.PHONY: fuzz
fuzz:
	@$(MAKE) --no-print-directory CC=clang CFLAGS="-g -fsanitize=fuzzer-no-link -Wno-pass-failed" SANITIZE=1 \
	    MPI=0 CUDA=0 BUILD=$(BUILD)/fuzz $(BUILD)/fuzz/fuzzer
	@status=0; for target in $(FUZZ_TARGETS); do \
	    echo "fuzzing $$target" && mkdir -p $(BUILD)/fuzz/corpus/$$target && \
	    CMOCKA_TEST_ABORT=1 FUZZ_TARGET=$$target $(BUILD)/fuzz/fuzzer -max_total_time=$(FUZZ_SECONDS) -timeout=20 \
	        -verbosity=0 -print_funcs=0 -print_final_stats=1 -artifact_prefix=$(BUILD)/fuzz/$$target- \
	        $(BUILD)/fuzz/corpus/$$target || status=1; \
	done; exit $$status
