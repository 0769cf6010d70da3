# make bench: lockstep beside PyTorch. WORKLOADS go to bench/run.py. PYTHON names one that has the packages already.
BENCH_VENV = $(BUILD)/bench-venv

$(BENCH_VENV)/installed:
	@$(PACKAGES) install bench
	python3 -m venv $(BENCH_VENV)
	$(BENCH_VENV)/bin/pip install --disable-pip-version-check 'torch>=2.10' 'transformers>=5' numpy pillow peft tensorboard
	@touch $@

.PHONY: bench
bench: all $(if $(PYTHON),,$(BENCH_VENV)/installed)
	@$(or $(PYTHON),$(BENCH_VENV)/bin/python) -Bu bench/run.py --lockstep $(BUILD)/lockstep $(WORKLOADS)

# make bench-preference: DPO on SmolLM2, which `make released-models` fetches, beside trl.
.PHONY: bench-preference
bench-preference: all $(if $(PYTHON),,$(BENCH_VENV)/installed)
	@$(if $(PYTHON),,$(BENCH_VENV)/bin/pip install --quiet --disable-pip-version-check 'trl==1.20.*')
	@for what in learn speed; do \
	    $(or $(PYTHON),$(BENCH_VENV)/bin/python) -Bu bench/preference.py $$what --lockstep $(BUILD)/lockstep || exit; done
