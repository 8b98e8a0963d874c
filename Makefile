PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

PYTEST := -m pytest -q --numprocesses=auto --dist=worksteal

.PHONY: demo test test-all lint docs speed gpu package

demo: $(VENV)/installed
	$(BIN)/ctmem forecast examples/co2.csv --horizon "3 years" --out co2_forecast.csv --plot co2_forecast.png

test: $(VENV)/with-test
	$(BIN)/python $(PYTEST) --maxprocesses=4 --quick

test-all: $(VENV)/with-test
	$(BIN)/python $(PYTEST) --maxprocesses=4

lint: $(VENV)/with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python

docs: $(VENV)/with-dev
	$(BIN)/mkdocs build --strict

# discretax is pure Python, but its metadata allows only Python 3.12.
speed: $(VENV)/with-benchmarks
	$(BIN)/python -m pip install --quiet --no-deps --ignore-requires-python discretax==0.3.0
	$(BIN)/python -m benchmarks speed

# In the present environment, so that it needs no network.
gpu: export XLA_PYTHON_CLIENT_PREALLOCATE := false
gpu: export JAX_PLATFORMS := cuda,cpu
gpu:
	$(PYTHON) $(PYTEST) --maxprocesses=16 --quick tests/test_kernel.py tests/test_laws.py \
		-k "test_kernel or test_values or test_gradients or second_order"
	$(PYTHON) -m benchmarks speed --family spectral --dtype float32 bfloat16 \
		--shape 32 16384 256 256 --shape 50 784 128 128

# Builds the sdist, and from it the wheel, and tries that outside the checkout.
package: $(VENV)/with-dev
	rm -rf dist
	$(BIN)/python -m build
	PYTHON=$(PYTHON) .ci/try-install "$(CURDIR)"/dist/*.whl

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

# Each target installs only the extra that it needs, and again if the requirements change.
$(VENV)/with-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
