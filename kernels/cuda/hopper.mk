# make hopper: fetches NVIDIA's libraries with fast kernels for Hopper (0.9 GB), and builds with them from then on.
# The wheels are only unpacked; nothing needs Python afterwards.
NVIDIA_WHEELS = nvidia-cublas==13.11.0.59 nvidia-cudnn-cu13==9.29.0.40 nvidia-cudnn-frontend==1.35.1
CUDNN_OBJECT = $(BUILD)/liblockstep-cudnn.so

.PHONY: hopper
ifeq ($(CUDA),1)
hopper: $(NVIDIA)/fetched
	@$(MAKE) --no-print-directory all

$(NVIDIA)/wheels: FORCE
	@$(call remember,$(NVIDIA_WHEELS))

$(NVIDIA)/fetched: $(NVIDIA)/wheels
	@$(NVCC) --version | grep -q 'release 13' || { echo "these libraries are for CUDA 13; see docs/gpu.md" >&2; exit 1; }
	@$(PACKAGES) install bench
	@rm -f $@
	python3 -m venv $(NVIDIA)/pip
	$(NVIDIA)/pip/bin/pip install --quiet --disable-pip-version-check --no-deps --no-compile --only-binary :all: \
	    --upgrade --target $(NVIDIA) $(NVIDIA_WHEELS)
	@rm -rf $(NVIDIA)/pip $(NVIDIA)/cudnn
	@touch $@

all: $(if $(NVIDIA_FOLDERS),$(CUDNN_OBJECT))

# It only builds plans, and takes minutes to compile with optimisation.
$(BUILD)/objects/cuda/kernels/cuda/cudnn/graphs.o: kernels/cuda/cudnn/graphs.cpp $(BUILD)/cuda-settings
	@mkdir -p $(@D)
	@echo "c++ $<"
	@$(CXX) -std=c++17 -I. -Wall -Wextra $(if $(filter 1,$(WERROR)),-Werror) -fPIC -ffunction-sections \
	    -fvisibility=hidden -isystem $(NVIDIA)/include -isystem $(NVIDIA)/nvidia/cudnn/include $(CUDA_INCLUDES) \
	    -MMD -MP -c $< -o $@

# cuDNN would look for its own parts in LD_LIBRARY_PATH first, and may find another version's, so they are linked too.
CUDNN_PARTS = $(patsubst %,-l:libcudnn%.so.9,_graph _heuristic _engines_precompiled _engines_runtime_compiled)
$(CUDNN_OBJECT): $(BUILD)/objects/cuda/kernels/cuda/cudnn/graphs.o $(CUDA_BASE_OBJECTS)
	@echo "link $@"
	@$(LINK_SHARED) -Xlinker --strip-all,--no-as-needed -l:libcudnn.so.9 $(CUDNN_PARTS) -lnvrtc
else
hopper:
	@echo "make hopper needs nvcc on PATH; see docs/gpu.md" >&2; exit 1
endif
