PYTHON ?= python3
TYPE ?= auto
# Relative paths only, so that the checkout may lie under a path with spaces.
PY := .venv/bin/python
READY := .venv/.installed
DEV_READY := .venv/.installed-dev
TOO_OLD := voxgate needs Python 3.11 or later, and this is %d.%d. Name a newer one, as in: make PYTHON=python3.12
NEW_ENOUGH := import sys; sys.version_info >= (3, 11) or sys.exit("$(TOO_OLD)" % sys.version_info[:2])
ifeq ($(OS),Windows_NT)
$(error voxgate runs on Linux and macOS. On Windows, install it inside WSL)
endif

.PHONY: install check check-2507 check-2602 check-streamed convert test test-slow lint unit unit-slow wheel sensitivity catalogue

install: $(READY)

$(READY): pyproject.toml constraints.txt
	@$(PY) -c '$(NEW_ENOUGH); import pip' 2>/dev/null || { $(PYTHON) -c '$(NEW_ENOUGH)' && $(PYTHON) -m venv --clear .venv; }
	$(if $(TORCH_INDEX),$(PY) -m pip install --quiet --constraint constraints.txt --index-url $(TORCH_INDEX) torch)
	$(PY) -m pip install --quiet --constraint constraints.txt --editable .
	touch $@

$(DEV_READY): $(READY)
	$(PY) -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

check: $(READY)
ifdef MODEL
	$(PY) -m voxgate check "$(MODEL)" --type $(TYPE)
else
	@$(MAKE) --no-print-directory --jobs 3 check-streamed check-2507 check-2602
endif

# Side by side with one thread each, since the small fixtures gain little from more. Their progress bars would collide.
ONE_OF_THREE := OMP_NUM_THREADS=1 NUMBA_NUM_THREADS=1 TTY_INTERACTIVE=0 $(PY) -m voxgate check
check-2507 check-2602: check-%:
	$(ONE_OF_THREE) sharp-$* --type $(TYPE)
check-streamed:
	$(ONE_OF_THREE) sharp-2602 --type $(TYPE) --stream

convert: $(READY)
	$(if $(MODEL),,$(error Name a model, as in: make convert MODEL=voxtral-mini-3b-2507))
	$(PY) -m voxgate convert "$(MODEL)" --type $(TYPE)

test: $(DEV_READY)
	@$(MAKE) --no-print-directory --jobs 2 lint unit

test-slow: $(DEV_READY)
	@$(MAKE) --no-print-directory --jobs 2 wheel unit-slow

lint: $(DEV_READY)
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy
	$(PY) -c "from importlinter.cli import lint_imports_command; lint_imports_command()"

wheel: $(DEV_READY)
	$(PY) .ci/check_wheel.py

# One thread a worker: two full-width workers would fight over the cores.
PYTEST := OMP_NUM_THREADS=1 NUMBA_NUM_THREADS=1 $(PY) -m pytest --quiet -rfEs --numprocesses auto --maxprocesses 4 --dist worksteal
unit: $(DEV_READY)
	$(PYTEST) -m 'not slow'

unit-slow: $(DEV_READY)
	$(PYTEST) -m slow

sensitivity: $(DEV_READY)
	$(PY) -m tests.sensitivity

catalogue: $(DEV_READY)
	$(PY) -m tests.catalogue_page
