# make sim: the program with the CUDA back end compiled for the host, against stand-ins for NVIDIA's libraries.
# Each tests/sim/test_*.c is linked in the same way, with the other C files of this folder.
.PHONY: sim
ifeq ($(CUDA)$(NCCL),11)
SIM_SOURCES = $(CUDA_SOURCES) dist/transport_nccl.c $(wildcard tests/sim/*.cpp)
SIM_OBJECTS = $(patsubst %,$(BUILD)/objects/sim/%.o,$(basename $(SIM_SOURCES)))
SIM_FLAGS = -std=c++17 -I. -O2 -g -fno-strict-aliasing -ffp-contract=off -Wall -Wextra $(SANITIZERS) \
            $(if $(filter 1,$(WERROR)),-Werror) $(CUDA_INCLUDES) $(LIBRARY_CFLAGS)
SIM_TESTS = $(patsubst %.c,$(BUILD)/%,$(wildcard tests/sim/test_*.c))
SIM_TEST_HELPERS = $(patsubst %.c,$(BUILD)/objects/%.o,\
                     $(filter-out tests/sim/test_% tests/kernels/test_%,$(wildcard tests/sim/*.c tests/kernels/*.c tests/support/*.c))) \
                   $(BUILD)/objects/sim/tests/sim/probes.o

sim: $(BUILD)/sim/lockstep
TEST_PROGRAMS += $(SIM_TESTS)
test: sim $(SIM_TESTS)

$(BUILD)/objects/sim/%.o: %.cu $(SETTINGS)
	@mkdir -p $(@D)
	@echo "simulate $<"
	@$(CXX) $(SIM_FLAGS) -x c++ -include tests/sim/device.h -MMD -MP -c $< -o $@

$(BUILD)/objects/sim/%.o: %.cpp $(SETTINGS)
	@mkdir -p $(@D)
	@echo "c++ $<"
	@$(CXX) $(SIM_FLAGS) -MMD -MP -c $< -o $@

$(BUILD)/objects/sim/%.o: %.c $(SETTINGS)
	@mkdir -p $(@D)
	@$(CC) $(ALL_CFLAGS) $(CUDA_INCLUDES) -MMD -MP -c $< -o $@

# The stand-in loader comes ahead of the archive, so kernels/load_cuda.c is left out.
$(BUILD)/sim/lockstep: $(BUILD)/objects/tools/main.o $(SIM_OBJECTS) $(BUILD)/liblockstep.a
	@mkdir -p $(@D)
	@echo "link $@"
	@$(CXX) -fopenmp -pthread $(SANITIZERS) $(LDFLAGS) $^ $(LIBRARY_LIBS) -o $@

$(SIM_TESTS): $(BUILD)/%: $(BUILD)/objects/%.o $(SIM_TEST_HELPERS) $(SIM_OBJECTS) $(BUILD)/liblockstep.a
	@mkdir -p $(@D)
	@$(CXX) -fopenmp -pthread $(SANITIZERS) $(LDFLAGS) $^ $(LIBRARY_LIBS) -lcmocka -o $@
else
sim:
	@echo "the simulator needs the headers of CUDA and NCCL: put nvcc on PATH, and see docs/gpu.md" >&2; exit 1
endif
