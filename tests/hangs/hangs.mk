# build/tests/hangs/toy is a job with no model, which does as its arguments say. The watchdog's tests drive it.
$(BUILD)/tests/hangs/toy: $(BUILD)/objects/tests/hangs/toy/toy.o $(BUILD)/liblockstep.a
	@mkdir -p $(@D)
	@$(CC) $(ALL_CFLAGS) $(LDFLAGS) $^ $(LIBRARY_LIBS) -o $@

$(patsubst %.c,$(BUILD)/%,$(wildcard tests/hangs/test_*.c)): | $(BUILD)/tests/hangs/toy
