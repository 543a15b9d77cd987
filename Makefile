# Each target sets up what it needs, in .venv.

PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint bench

# The demo; with REPO and URL, a real mirror. ARGS takes further options of `mirrord run`.
# The values travel as variables, so that no character in them means anything to the shell.
export REPO URL
run: .venv/runtime
	@$(BIN)/mirrord $(if $(URL),run,demo) $(if $(REPO),"$$REPO") $(if $(URL),"$$URL") $(ARGS)

test: .venv/test
	$(BIN)/pytest -n 3 $(ARGS)

bench: .venv/test
	$(BIN)/python -m bench $(ARGS)

lint: .venv/lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/runtime: pyproject.toml pins.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint pins.txt --editable .
	@touch $@

.venv/test .venv/lint: .venv/runtime
	$(BIN)/pip install --quiet --constraint pins.txt --editable '.[$(@F)]'
	@touch $@
