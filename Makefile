PYTHON ?= python3
BIN := .venv/bin
# The release that we test. With no NVIDIA driver it is the CPU build,
# as on PyPI torch for Linux brings gigabytes of CUDA libraries. If pip has an index of your own, that one is used.
TORCH ?= torch==2.13.0
CPU_INDEX := https://download.pytorch.org/whl/cpu
PIP := $(BIN)/python -m pip

.PHONY: demo lab lab-marshal lab-agon lab-screening lab-latent lab-three test test-lowest gpu-check

demo: .venv/.installed
	$(BIN)/python train_marshal.py --preset cpu

# Run it again to see the curve again, or to go on after a stop.
lab: .venv/.installed
	$(BIN)/python train_marshal.py --preset lab --resume --out runs/lab
	$(BIN)/python -m evaluation.curve runs/lab eval/tictactoe/random/return eval/tictactoe/perfect/return
	@echo "To play against it: $(BIN)/python -m evaluation.play --model runs/lab"

# The tables of docs/results.md. Each goes on where it stopped.
SWEEP := $(BIN)/python -m lab.sweep
COMPARE := $(BIN)/python -m evaluation.compare
SEEDS := 0 1 2 3 4
AGON_METRICS := $(foreach name,pass@1_equal_tokens pass@1 draft_pass@1 pass@1_shuffled_drafts pass@1_two_samples \
  pass@1_likelier_of_two pass@1_cascade pass@1_twice_the_length,--metric $(name))

lab-marshal: .venv/.installed
	$(SWEEP) marshal --preset lab --seeds $(SEEDS) --out runs/ablate-tictactoe \
	  --steps 100 --episodes 96 --baseline seat --uniform-kl 0.1 --uniform-kl-decay 0.2 \
	  --ablate advantage=trajectory advantage=centre-then-sum shared-baseline=true \
	  opponent=perfect opponent=random games=tictactoe,kuhn,mini_hanabi
	$(SWEEP) marshal --preset lab --seeds $(SEEDS) --out runs/ablate-hanabi --games mini_hanabi \
	  --steps 240 --baseline seat --ablate baseline=index advantage=trajectory advantage=centre-then-sum
	$(COMPARE) runs/ablate-tictactoe
	$(COMPARE) runs/ablate-hanabi

lab-agon: .venv/.installed
	for task in search:40 chain:10 digit:10; do \
	  $(SWEEP) agon --preset lab --seeds $(SEEDS) --out runs/ablate-$${task%:*} \
	    --data lab-$${task%:*} --steps $${task#*:} \
	    --ablate steps=0 'method=grpo work-tokens=1' 'method=grpo lr=8e-3' method=no-exchange \
	    method=self-refine method=cooperative method=margin method=fixed-roles \
	  && $(COMPARE) runs/ablate-$${task%:*} $(AGON_METRICS) || exit; \
	done

# The runs that screen have fewer tokens for their steps, by as many as the screening takes.
# Seeds 10 to 12 are left out, as the settings were chosen on them.
lab-screening: SEEDS := 0 1 2 3 4 5 6 7 8 9 13 14
lab-screening: .venv/.installed
	$(BIN)/python train_agon.py --preset lab --method grpo --data lab-digit --steps 100 \
	  --resume --out runs/digits
	for method in agon grpo; do \
	  $(SWEEP) agon --preset lab --seeds $(SEEDS) --out runs/screening/$$method --method $$method \
	    --data lab-mixed --init-from runs/digits --tokens 40000 --ablate 'screen=480 tokens=27000' \
	  && $(COMPARE) runs/screening/$$method || exit; \
	done

lab-latent: .venv/.installed
	for task in search:40 chain:10 digit:10 secret:10; do \
	  $(SWEEP) agon --preset lab --seeds $(SEEDS) --out runs/ablate-$${task%:*} \
	    --data lab-$${task%:*} --steps $${task#*:} --ablate exchange=latent method=no-exchange \
	  && $(COMPARE) runs/ablate-$${task%:*} \
	  && $(BIN)/python -m evaluation.exchange runs/ablate-$${task%:*}/exchange=latent-seed? || exit; \
	done

lab-three: .venv/.installed
	$(SWEEP) marshal --preset lab --out runs/kuhn3 --games kuhn3 --ablate shared-baseline=true
	$(SWEEP) marshal --preset lab --out runs/hanabi3 --games hanabi3
	$(SWEEP) marshal --preset lab --out runs/public_goods --games public_goods --seeds $(SEEDS)
	$(COMPARE) runs/kuhn3
	$(COMPARE) runs/hanabi3
	$(COMPARE) runs/public_goods $(foreach name,welfare equality gives promises intent_kept \
	  promises_kept,--metric public_goods/self/$(name))

test: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	.ci/layers
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal

# The tests again, with every package at the lower bound that requirements.txt gives it.
test-lowest:
	$(PYTHON) -m venv .venv-lowest
	sed 's/>=/==/' requirements.txt > .venv-lowest/requirements.txt
	.venv-lowest/bin/python -m pip install -r .venv-lowest/requirements.txt pytest-xdist
	OMP_NUM_THREADS=1 .venv-lowest/bin/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal

# Installs nothing, as it must run with no network: it takes .venv if there is one, or else $(PYTHON).
gpu-check:
	HF_HUB_OFFLINE=1 $(or $(wildcard $(BIN)/python),$(PYTHON)) -m bench.gpu_check

.venv/.installed: requirements.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	if $(BIN)/python -c 'import torch' 2>/dev/null; then :; \
	elif command -v nvidia-smi >/dev/null; then $(PIP) install '$(TORCH)'; \
	elif $(PIP) config list | grep index-url >/dev/null; then $(PIP) install '$(TORCH)'; \
	else $(PIP) install '$(TORCH)' --index-url $(CPU_INDEX) --retries 1 || $(PIP) install '$(TORCH)'; fi
	$(PIP) install -r requirements.txt
	touch $@

.venv/.installed-dev: requirements-dev.txt .venv/.installed
	$(PIP) install -r requirements-dev.txt
	touch $@
