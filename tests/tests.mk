# Each tests/*/test_*.c is one cmocka program, linked with tests/support and with the other C files of its own folder.
# Those in tests/sim need the CUDA headers; its own makefile adds them.
TEST_SOURCES = $(filter-out tests/sim/%,$(wildcard tests/*/test_*.c))
TEST_PROGRAMS += $(TEST_SOURCES:%.c=$(BUILD)/%)
helpers_in = $(patsubst %.c,$(BUILD)/objects/%.o,$(filter-out $(wildcard $(1)/test_*.c),$(wildcard $(1)/*.c)))

.SECONDEXPANSION:
$(TEST_SOURCES:%.c=$(BUILD)/%): $(BUILD)/%: $(BUILD)/objects/%.o $$(call helpers_in,$$(*D)) \
        $(call helpers_in,tests/support) $(BUILD)/liblockstep.a
	@mkdir -p $(@D)
	@$(CC) $(ALL_CFLAGS) $(LDFLAGS) $^ $(LIBRARY_LIBS) -lcmocka -o $@

.PHONY: test sanitize
test: all $(TEST_PROGRAMS)
	@LOCKSTEP_BUILD=$(abspath $(BUILD)) tests/run $(TEST_PROGRAMS)

# make sanitize: the tests again under ASan and UBSan, but for the longest and those that time jobs out.
SANITIZED_TESTS = $(filter-out %/test_kills %/test_campaign %/test_network %/test_watchdog %/test_install \
                    %/test_scripts, \
                    $(TEST_SOURCES:%.c=$(BUILD)/sanitized/%))
sanitize:
	@$(MAKE) --no-print-directory SANITIZE=1 CUDA=0 BUILD=$(BUILD)/sanitized TEST_PROGRAMS='$(SANITIZED_TESTS)' test
