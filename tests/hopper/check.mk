# make check-hopper: the real libraries of `make hopper` take our descriptions of their work, with no GPU.
HOPPER_TESTS = $(BUILD)/tests/hopper

# Every other call that the toolkit's stub of the driver knows gives the stub's answer, 34.
$(HOPPER_TESTS)/libcuda.so.1: tests/hopper/driver.c
	@mkdir -p $(@D)
	@nm -D --defined-only $(firstword $(wildcard $(CUDA_FOLDERS:=/stubs/libcuda.so))) | \
	    awk '$$3 ~ /^cu/ { print "__attribute__((weak)) int " $$3 "(void) { return 34; }" }' | \
	    $(CC) -shared -fPIC -Wl,-soname=$(@F) $< -x c - -o $@

# The toolkit's own, older libraries are put in the way, as they are on many hosts.
AMONG_OLDER = LD_LIBRARY_PATH=$(HOPPER_TESTS):$(BUILD):$(lastword $(CUDA_FOLDERS))

.PHONY: check-hopper
check-hopper: hopper $(HOPPER_TESTS)/libcuda.so.1
	@$(NVCC) -std=c++17 -I. -arch=sm_90 tests/hopper/cublas_descriptors.cu $(CUDA_BASE_OBJECTS) -L$(BUILD) -llockstep-cuda \
	    $(LIBRARY_PATHS) -Xlinker --gc-sections -lcublasLt -o $(HOPPER_TESTS)/cublas_descriptors
	@$(CC) $(ALL_CFLAGS) $(CUDA_INCLUDES) tests/hopper/cudnn_plans.c $(CUDNN_OBJECT) -lm -o $(HOPPER_TESTS)/cudnn_plans
	@$(AMONG_OLDER) $(HOPPER_TESTS)/cublas_descriptors
	@$(AMONG_OLDER) $(HOPPER_TESTS)/cudnn_plans
