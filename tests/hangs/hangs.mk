# build/tests/hangs/toy is a job with no model, which does as its arguments say. The watchdog's tests drive it.
$(BUILD)/tests/hangs/toy: $(BUILD)/objects/tests/hangs/toy/toy.o $(BUILD)/liblockstep.a
	@mkdir -p $(@D)
	@$(CC) $(ALL_CFLAGS) $(LDFLAGS) $^ $(LIBRARY_LIBS) -o $@

$(patsubst %.c,$(BUILD)/%,$(wildcard tests/hangs/test_*.c)): | $(BUILD)/tests/hangs/toy

# make campaign [RUNS=2000 SEED=1 FIRST=0 TIMEOUT=2]: seeded faults in the real trainer. `make test` runs a few.
.PHONY: campaign
campaign: $(BUILD)/lockstep $(BUILD)/tests/hangs/test_campaign
	@LOCKSTEP_BUILD=$(abspath $(BUILD)) $(BUILD)/tests/hangs/test_campaign $(or $(RUNS),2000) $(or $(SEED),1) \
	    $(or $(FIRST),0) $(TIMEOUT)
