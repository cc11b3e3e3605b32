# The version in .python-version: onnxruntime, which the tests need, has no build for a later one yet.
PYTHON ?= $(shell command -v python$$(cat .python-version) || echo python3)
BIN := .venv/bin

# The newest releases that the tests have passed on. Choose others with `make demo TORCH=...`.
TORCH ?= 'torch<2.17' 'torchvision<0.30'

.PHONY: demo test gpu lint keys site originals install

demo: install  ## Train and evaluate on generated images
	$(BIN)/python tools/train.py demo output=runs/demo
	$(BIN)/python tools/eval.py runs/demo/best.pt

test: install  ## Run the tests, on the CPU
	CUDA_VISIBLE_DEVICES= $(BIN)/python -m pytest -q -n 2 --dist loadfile

gpu: SHELL := bash
gpu: install  ## Run a GPU's tests and benchmark, and keep the results in runs/gpu.txt
	@$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("PyTorch sees no GPU.")'
	mkdir -p runs
	set -o pipefail; { \
	    OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --maxprocesses 12 -k 'not compiling' tests/fast/gpu; \
	    tests=$$?; $(BIN)/python tools/benchmark.py --gpu && exit $$tests; \
	} 2>&1 | tee runs/gpu.txt

lint: install  ## Check style, types and the order of imports
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

keys: install  ## Write the generated files in docs/: the keys, the commands, the API and the notebook
	$(BIN)/python -m tools.manual

site: install  ## Build the manual, and serve it on this machine
	$(BIN)/mkdocs serve

originals: install  ## Note that the fast path agrees with the model's code as it now is
	$(BIN)/python -m fpn_det.fast.originals

install: .venv/installed

.venv/installed: setup.cfg pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 14) or sys.exit("Python 3.14 is needed: make PYTHON=python3.14 ...")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install $(TORCH) -e '.[dev,export]'
	touch $@
