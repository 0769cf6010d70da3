# Resizing uses AVX2, which is the baseline on x86-64, as it is for the kernels.
$(BUILD)/objects/data/image/resize.o: ALL_CFLAGS += $(if $(X86),-mavx2)

$(BUILD)/bench/tiling: $(BUILD)/objects/bench/tiling.o $(BUILD)/liblockstep.a
	@mkdir -p $(@D)
	@$(CC) $(ALL_CFLAGS) $(LDFLAGS) $^ $(LIBRARY_LIBS) -o $@
