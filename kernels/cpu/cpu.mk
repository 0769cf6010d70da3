# The kernels' loops vectorise only if math functions need not set errno or trap. Neither flag changes a value.
CPU_FLAGS = -fno-math-errno -fno-trapping-math $(if $(X86),-mavx2 -mfma)
$(BUILD)/objects/kernels/cpu/%.o: BASE_FLAGS += $(CPU_FLAGS)
$(BUILD)/objects/kernels/cpu/small_product.o: BASE_FLAGS += -ffp-contract=fast
$(BUILD)/objects/kernels/cpu/onednn.o: BASE_FLAGS += -DHAS_ONEDNN=$(ONEDNN)
