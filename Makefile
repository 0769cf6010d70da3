# make            builds build/lockstep and build/train        make setup   installs the packages that it needs
# make test       runs the tests                               make demo    trains a small model on 2 ranks
# make install    copies the program under PREFIX              make lint    runs the linters, after make setup-lint
# Options: MPI=0 (no mpirun: ranks join over TCP), CUDA=0 (no toolkit), ONEDNN=0 (no bf16 instructions on the CPU),
#          SANITIZE=1 (ASan and UBSan), WERROR=1, BUILD=folder

BUILD ?= build
MPI ?= 1
MPI_MODULE ?= mpi-c
CUDA ?= $(if $(shell command -v nvcc),1,0)
CFLAGS ?= -O3 -g
PACKAGES = CC='$(CC)' CPPFLAGS='$(CPPFLAGS)' MPI_MODULE='$(MPI_MODULE)' scripts/packages
X86 := $(filter x86_64%,$(shell $(CC) -dumpmachine 2>/dev/null || uname -m))
# oneDNN is used if it is installed, or is about to be.
HAS_ONEDNN = $(filter setup setup-lint,$(MAKECMDGOALS))$(shell $(PACKAGES) check onednn 2>/dev/null && echo yes)
ifndef ONEDNN
ONEDNN := $(if $(and $(X86),$(HAS_ONEDNN)),1,0)
endif
$(if $(filter 0 1,$(ONEDNN)),,$(error ONEDNN is 0 or 1, not $(ONEDNN)))
ROOMS = base data dist kernels model train tools
FOLDERS = $(wildcard $(ROOMS) configs bench docs scripts tests .ci)

# Expanded by the shell in each recipe, not by make, so that `make setup test` sees what setup has just installed.
LIBRARIES = openblas jansson libxxhash libutf8proc libpcre2-8 libjpeg libpng zlib libwebp libwebpdemux nettle \
            $(if $(filter 1,$(MPI)),$(MPI_MODULE))
LIBRARY_CFLAGS = $$(pkg-config --cflags $(LIBRARIES) | sed 's/-I/-isystem /g')
LIBRARY_LIBS = $$(pkg-config --libs $(LIBRARIES)) $(if $(filter 1,$(ONEDNN)),-ldnnl) -lgif -lm -ldl

# Contraction is off because resizing must match Pillow's arithmetic; kernels ask for it where they want it.
BASE_FLAGS = -std=c11 -D_GNU_SOURCE -I. -fopenmp -pthread -ffp-contract=off -Wall -Wextra
SANITIZERS = $(if $(filter 1,$(SANITIZE)),-fsanitize=address -fsanitize=undefined -fno-sanitize-recover=all -O1)
ALL_CFLAGS = $(BASE_FLAGS) $(CPPFLAGS) $(CFLAGS) $(SANITIZERS) $(if $(filter 1,$(WERROR)),-Werror)

ifneq ($(MPI),1)
UNUSED_TRANSPORT = dist/transport_mpi.c
BASE_FLAGS += -DHAS_MPI=0
endif
SOURCES = $(filter-out tools/main.c tools/demo/% kernels/cuda/% dist/transport_nccl.c $(UNUSED_TRANSPORT), \
            $(wildcard $(ROOMS:=/*.c) $(ROOMS:=/*/*.c)))
OBJECTS = $(SOURCES:%.c=$(BUILD)/objects/%.o)

.PHONY: all setup clean FORCE
.SECONDARY:
.DELETE_ON_ERROR:
all: $(BUILD)/lockstep $(BUILD)/train

BUILD_PACKAGES = build $(if $(filter 1,$(ONEDNN)),onednn)
setup:
	@$(PACKAGES) install $(BUILD_PACKAGES) test $(if $(filter 1,$(MPI)),mpi run)

# A recipe that writes its argument to the target only if that differs, so that what depends on it is rebuilt only then.
quoted = '$(subst ','\'',$(1))'
remember = mkdir -p $(@D) && { printf '%s\n' $(quoted) | cmp -s - $@ || { [ -e $@ ] && old= || old=-t200001010000; printf '%s\n' $(quoted) >$@; touch $$old $@; }; }

# Every object depends on this. It waits for `setup` if that was asked for too, and names any package that is missing.
SETTINGS = $(BUILD)/settings
$(SETTINGS): FORCE $(filter setup setup-lint,$(MAKECMDGOALS))
	@$(PACKAGES) check $(BUILD_PACKAGES) $(if $(filter 1,$(MPI)),mpi) $(if $(filter test,$(MAKECMDGOALS)),test)
	@$(call remember,$(CC) $(CPPFLAGS) $(CFLAGS) $(SANITIZERS) $(LDFLAGS) $(LIBRARIES) $(ONEDNN))

$(BUILD)/objects/%.o: %.c $(SETTINGS)
	@mkdir -p $(@D)
	@echo "cc $<"
	@$(CC) $(ALL_CFLAGS) $(LIBRARY_CFLAGS) -MMD -MP -c $< -o $@

$(BUILD)/liblockstep.a: $(OBJECTS)
	@rm -f $@ && $(AR) qcs $@ $^

$(BUILD)/lockstep: $(BUILD)/objects/tools/main.o $(BUILD)/liblockstep.a
	@echo "link $@"
	@$(CC) $(ALL_CFLAGS) $(LDFLAGS) $^ $(LIBRARY_LIBS) -o $@

$(BUILD)/train: $(BUILD)/lockstep
	@ln -sf lockstep $@

clean:
	rm -rf $(BUILD)

include $(wildcard $(FOLDERS:=/*.mk) $(FOLDERS:=/*/*.mk))
-include $(shell find $(BUILD)/objects -name '*.d' 2>/dev/null)
