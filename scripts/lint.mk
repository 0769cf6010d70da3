# make lint: every linter, or one of lint-format, lint-commas, lint-tidy and lint-scripts.
# make setup-lint: their tools.
LINT_TOOLS = $(BUILD)/lint-tools
LINT_JOBS ?= 2
files_named = $(sort $(foreach pattern,$(1),$(shell find $(FOLDERS) -type f -name '$(pattern)')))

# Without the toolkit, clang-tidy cannot parse the files that include NVIDIA's headers, and likewise for MPI.
UNPARSABLE = $(if $(NCCL),,dist/transport_nccl.c tests/sim/% kernels/cuda/%) $(if $(filter 1,$(MPI)),,dist/transport_mpi.c)
C_FILES = $(filter-out $(UNPARSABLE),$(call files_named,*.c))
CLANG_FLAGS = $(BASE_FLAGS) $(CPU_FLAGS) -DHAS_ONEDNN=$(ONEDNN) $(LIBRARY_CFLAGS) $(CUDA_INCLUDES) -fno-caret-diagnostics
PYTHON_FILES = $(call files_named,*.py)

.PHONY: lint lint-format lint-commas lint-tidy lint-scripts lint-packages setup-lint
lint: lint-format lint-commas lint-scripts lint-tidy

# Debian 12 has no ruff, so the Python tools come from PyPI, into the build folder.
setup-lint: setup
	@$(PACKAGES) install lint
	@[ -x $(LINT_TOOLS)/bin/mypy ] || { python3 -m venv $(LINT_TOOLS) && \
	    $(LINT_TOOLS)/bin/pip install --quiet --disable-pip-version-check ruff==0.17.8 mypy==2.5.0; }

lint-packages: $(SETTINGS) $(filter setup-lint,$(MAKECMDGOALS))
	@$(PACKAGES) check lint test

lint-format: lint-packages
	@echo "clang-format"
	@clang-format --dry-run --Werror $(call files_named,*.c *.h *.cu *.cuh *.cpp *.hpp)

# One statement on a line. -Wcomma passes over those in a macro's arguments, so clang-query looks too. It exits with
# 0 whatever it finds, so any output but its count of none is a failure.
lint-commas: lint-packages
	@echo "clang-query"
	@! printf '%s\n' $(C_FILES) | xargs -P $(LINT_JOBS) -I FILE \
	    clang-query -f scripts/commas.query FILE -- $(CLANG_FLAGS) -w 2>&1 | grep -vx '0 matches.'

lint-tidy: lint-packages
	@echo "clang-tidy"
	@printf '%s\n' $(C_FILES) | xargs -P $(LINT_JOBS) -I FILE clang-tidy --quiet FILE -- $(CLANG_FLAGS) -Wcomma

lint-scripts: export PATH := $(abspath $(LINT_TOOLS))/bin:$(PATH)
lint-scripts: lint-packages
	@echo "shellcheck, ruff, mypy"
	@grep -rlE '^#!(/usr)?/bin/(env )?(ba)?sh' $(FOLDERS) | xargs shellcheck
	@command -v ruff >/dev/null && command -v mypy >/dev/null || { echo "run \`make setup-lint\` first" >&2; exit 1; }
	@ruff check --quiet --no-cache --line-length 120 $(PYTHON_FILES)
	@for file in $(filter-out tests/%,$(PYTHON_FILES)); do \
	    mypy --no-error-summary --ignore-missing-imports --disallow-untyped-defs --cache-dir $(BUILD)/mypy $$file || exit; done
