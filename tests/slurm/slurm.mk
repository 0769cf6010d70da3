# make check-slurm: configs/slurm.sh under a real Slurm of two nodes. It needs root, and takes a few minutes.
.PHONY: check-slurm
check-slurm: all
	@PATH=$$PATH:/usr/sbin $(PACKAGES) install slurm
	@tests/slurm/check $(abspath $(BUILD))/lockstep
