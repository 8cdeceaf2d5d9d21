# Each target sets up what it needs in .venv. Pass flags as: make train ARGS="--algo qmix"
VERSION := $(shell cat .python-version)
PYTHON ?= python$(VERSION)
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
CHECK_VERSION := -c 'import sys; sys.exit("%d.%d" % sys.version_info[:2] != "$(VERSION)")' 2>/dev/null

.PHONY: train test

train: .venv/installed
	$(BIN)/python train.py --env decomp-v0 $(ARGS)

# The tests start many processes, and each would compile the source where Python writes no bytecode.
test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy mafqi train.py evaluate.py
	$(BIN)/lint-imports --no-cache
	$(BIN)/python -m compileall -q agents envs mafqi
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 $(ARGS)

# Without an installed interpreter of this version, uv downloads one. Without uv, pip provides it.
.venv/created: .python-version
	@if $(BIN)/python $(CHECK_VERSION) && test -x $(BIN)/pip; then :; \
	elif $(PYTHON) $(CHECK_VERSION); then $(PYTHON) -m venv --clear .venv; \
	elif command -v uv >/dev/null; then uv venv --clear --seed --python $(VERSION) .venv; \
	else (cd / && python3 -m pip install --quiet --upgrade --target "$(CURDIR)/build/uv" uv) \
		&& build/uv/bin/uv venv --clear --seed --python $(VERSION) .venv; fi
	touch $@

.venv/installed: .venv/created setup.cfg constraints.txt
	$(INSTALL) --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) --editable '.[dev]'
	touch $@
