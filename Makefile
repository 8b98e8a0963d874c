PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint docs speed

demo: $(VENV)/installed
	$(BIN)/ctmem forecast examples/co2.csv --horizon "3 years" --out co2_forecast.csv --plot co2_forecast.png

test: $(VENV)/with-test
	$(BIN)/python -m pytest -q --numprocesses=auto --maxprocesses=4 --dist=worksteal

lint: $(VENV)/with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python

docs: $(VENV)/with-dev
	$(BIN)/mkdocs build --strict

speed: $(VENV)/with-benchmarks
	$(BIN)/python -m benchmarks speed

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

# Each target installs only the extra that it needs, and again if the requirements change.
$(VENV)/with-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
