PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed
# Without bytecode, each process of the tests would compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run demo test test-slow lint format docs storyboards bench clean

run: $(READY)
	$(BIN)/adcp-http serve

demo: $(READY)
	$(BIN)/adcp-http serve --demo

test: $(READY)
	$(BIN)/pytest -n 3 --dist worksteal -m "not slow"

test-slow: $(READY)
	$(BIN)/pytest -n 2 --dist loadfile -m slow --timeout 900

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(READY)
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

docs: $(READY)
	$(BIN)/python -m tests.docs.options_page

storyboards: $(READY)
	$(BIN)/python -m tests.conformance.storyboards $(RELEASES)

bench: $(READY)
	$(BIN)/python -m benchmarks $(ARGS)

clean:
	rm -rf $(VENV) .cache dist adcp_http/core/protocol/schemas.zip adcp_http/types.py

$(READY): pyproject.toml hatch_build.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
