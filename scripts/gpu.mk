# make gpu-check: tries this build on a GPU.        make bundle: an archive from which a bare GPU host can check, and train.
.PHONY: gpu-check bundle
gpu-check: all
	@cd $(BUILD) && LOCKSTEP=./lockstep "$(CURDIR)/scripts/gpu-check"

# An RPATH, unlike a RUNPATH, also serves the libraries' own dependencies.
BUNDLE = $(BUILD)/lockstep-$(VERSION)-$(shell uname -m).tar.gz
BUNDLE_LDFLAGS = -Wl,--disable-new-dtags,-rpath,\$$$$ORIGIN/../lib/lockstep

bundle:
	@[ "$(CUDA)$(NCCL)" = 11 ] || { echo "a bundle needs nvcc on PATH, and nccl.h; see docs/gpu.md" >&2; exit 1; }
	@$(MAKE) --no-print-directory MPI=0 ONEDNN=0 BUILD=$(BUILD)/bundle NVIDIA=$(NVIDIA) DTAGS=enable \
	    LDFLAGS='$(LDFLAGS) $(BUNDLE_LDFLAGS)' all
	@scripts/bundle $(BUILD)/bundle $(BUNDLE)
