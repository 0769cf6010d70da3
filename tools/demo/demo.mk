$(BUILD)/draw: $(BUILD)/objects/tools/demo/draw.o $(BUILD)/liblockstep.a
	@$(CC) $(ALL_CFLAGS) $(LDFLAGS) $^ $(LIBRARY_LIBS) -o $@

.PHONY: demo
demo: $(BUILD)/lockstep $(BUILD)/train $(BUILD)/draw
	@tools/demo/run $(BUILD)
