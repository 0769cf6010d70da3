# The CUDA back end and the NCCL transport: two shared objects, which the program loads on demand.
# Options: NVCC=path, NCCL_HOME=the folder with NCCL's include/ and lib/, CUDA_ARCHS="80 90" (the last also as PTX)
NVCC ?= nvcc
CUDA_ARCHS ?= 80 90
CUDA_SOURCES = $(wildcard kernels/cuda/*.cu kernels/cuda/*/*.cu)
CUDA_OBJECT = $(BUILD)/liblockstep-cuda.so
NCCL_OBJECT = $(BUILD)/liblockstep-nccl.so
NVIDIA ?= $(BUILD)/nvidia
NVIDIA_FOLDERS = $(if $(wildcard $(NVIDIA)/fetched),$(abspath $(NVIDIA)/nvidia/cu13/lib $(NVIDIA)/nvidia/cudnn/lib))

.PHONY: spills
ifeq ($(CUDA),1)
# nvcc knows its own folders, in NVIDIA's layout, conda's and Debian's alike.
nvcc_folders = $(abspath $(shell $(NVCC) --dryrun -c -x cu /dev/null 2>&1 | \
                 sed -n 's/^.\$$ $(1)=//p' | tr -d '"' | tr ' ' '\n' | sed -n '/stubs/d; s/^$(2)//p'))
CUDA_INCLUDES := $(addprefix -isystem ,$(filter-out /usr/include,$(NCCL_HOME:=/include) $(call nvcc_folders,INCLUDES,-I)))
CUDA_FOLDERS := $(abspath $(NCCL_HOME:=/lib)) $(call nvcc_folders,LIBRARIES,-L)
NCCL := $(shell $(CC) $(CUDA_INCLUDES) -E -include nccl.h -x c /dev/null >/dev/null 2>&1 && echo 1)

NVCC_FLAGS = -std=c++17 -O3 -lineinfo -I. -Xcompiler -fPIC,-Wall -Xptxas -v \
             $(foreach arch,$(CUDA_ARCHS),-gencode arch=compute_$(arch),code=sm_$(arch)) \
             -gencode arch=compute_$(lastword $(CUDA_ARCHS)),code=compute_$(lastword $(CUDA_ARCHS)) \
             $(if $(filter 1,$(WERROR)),-Werror all-warnings -Xcompiler -Werror)
CUDA_BASE_OBJECTS = $(patsubst %,$(BUILD)/objects/cuda/base/%.o,clock error memory progress_bar text)
CUDA_KERNEL_OBJECTS = $(CUDA_SOURCES:%.cu=$(BUILD)/objects/cuda/%.o)
# The libraries of `make hopper` must win over older ones in LD_LIBRARY_PATH, which takes an RPATH and not a RUNPATH.
DTAGS ?= $(if $(NVIDIA_FOLDERS),disable,enable)
LIBRARY_PATHS = $(foreach folder,$(NVIDIA_FOLDERS) $(CUDA_FOLDERS),-L$(folder) -Xlinker -rpath=$(folder)) \
                -Xlinker --$(DTAGS)-new-dtags
LINK_SHARED = $(NVCC) -shared $(LIBRARY_PATHS) -Xlinker -soname=$(@F),--no-undefined,--gc-sections \
              $(filter %.o,$^) -lm -ldl -o $@

all: $(CUDA_OBJECT) $(if $(NCCL),$(NCCL_OBJECT))

$(BUILD)/cuda-settings: FORCE | $(SETTINGS)
	@$(call remember,$(NVCC) $(CUDA_ARCHS) $(CUDA_INCLUDES))

# What ptxas says of each kernel is kept for `make spills`, and the rest is shown.
$(BUILD)/objects/cuda/%.o: %.cu $(BUILD)/cuda-settings
	@mkdir -p $(@D)
	@echo "nvcc $<"
	@$(NVCC) $(NVCC_FLAGS) -MMD -MP -c $< -o $@ 2>$(@:.o=.log); status=$$?; \
	    grep -v '^ptxas info\|bytes stack frame' $(@:.o=.log) >&2; exit $$status

$(BUILD)/objects/cuda/%.o: %.c $(SETTINGS)
	@mkdir -p $(@D)
	@$(CC) $(filter-out -fopenmp $(SANITIZERS),$(ALL_CFLAGS)) $(CUDA_INCLUDES) -fPIC -ffunction-sections \
	    $(if $(filter base/%,$<),-fvisibility=hidden) -MMD -MP -c $< -o $@

$(CUDA_OBJECT): $(CUDA_KERNEL_OBJECTS) $(CUDA_BASE_OBJECTS) $(wildcard $(NVIDIA)/fetched)
	@echo "link $@"
	@$(if $(NCCL),,echo "nccl.h was not found, so this build can use only one GPU. Install NCCL, or set NCCL_HOME." >&2)
	@$(LINK_SHARED) -lcublasLt

# The back end is loaded first, so its soname is enough to find it.
$(NCCL_OBJECT): $(BUILD)/objects/cuda/dist/transport_nccl.o $(CUDA_BASE_OBJECTS) $(CUDA_OBJECT)
	@echo "link $@"
	@$(LINK_SHARED) --cudart none -L$(BUILD) -llockstep-cuda -l:libnccl.so.2

spills: $(CUDA_KERNEL_OBJECTS)
	@awk '/Function properties for/ { kernel = $$NF } /bytes spill/ { kernels++ } \
	      /bytes spill/ && $$5 + $$9 > 0 { print FILENAME ": " kernel ":" $$0; spilled++ } \
	      END { print spilled + 0 " of " kernels " compiled kernels spill registers"; exit spilled || !kernels }' \
	    $(^:.o=.log)
else
spills:
	@echo "no CUDA toolkit, so no kernel was checked for spills"
endif
