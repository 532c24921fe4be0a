# Each target first makes .venv and installs the project into it.
PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
# Idle threads must sleep, or they take the cores from the other process. Subprocesses reuse bytecode.
PYTEST := OMP_WAIT_POLICY=passive PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses 2

.PHONY: demo docs test test-wheel lint benchmark gpu-check

demo: $(INSTALLED)
	$(BIN)/cpc demo

test: $(INSTALLED)
	$(BIN)/pip install --quiet --disable-pip-version-check --editable docs/ecg
	$(PYTEST) --dist loadfile

# As a user installs it: the wheel with no extras, in a new environment, outside the checkout.
test-wheel:
	set -e; directory=$$(mktemp -d); trap 'rm -rf "$$directory"' EXIT; \
	$(PYTHON) -m venv "$$directory/venv"; \
	"$$directory/venv/bin/pip" install --quiet --disable-pip-version-check --no-compile . pytest; \
	cp tests/installed_wheel.py "$$directory"; \
	cd "$$directory" && venv/bin/pytest installed_wheel.py

docs: $(INSTALLED)
	$(BIN)/mkdocs build
	$(PYTEST) tests/manual_examples.py

benchmark: $(INSTALLED)
	$(BIN)/python tests/benchmarks/speed.py $(OPTIONS)

gpu-check: $(INSTALLED)
	$(BIN)/python tests/benchmarks/gpu_check.py $(OPTIONS)

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	touch $@
