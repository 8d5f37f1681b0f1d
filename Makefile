PYTHON ?= python3.15
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --constraints constraints.txt

.PHONY: lab test lint wheel bench notebooks lock

lab: .venv/.installed
	$(BIN)/interp lab notebooks

test: .venv/.installed
	CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel: .venv/.installed
	$(BIN)/python scripts/check_wheel.py

bench: .venv/.installed
	$(INSTALL) --group bench
	$(BIN)/python -m benchmarks

notebooks: .venv/.installed
	$(BIN)/python scripts/run_notebooks.py

lock: .venv/.created
	$(BIN)/uv pip compile pyproject.toml --quiet --group dev --group bench --upgrade --universal \
		--python $(BIN)/python --no-annotate --custom-compile-command 'make lock' \
		--output-file constraints.txt

# Creates the environment again whenever the required Python version changes.
.venv/.created: .python-version
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet --constraint constraints.txt uv
	touch $@

.venv/.installed: .venv/.created pyproject.toml constraints.txt
	$(INSTALL) --editable . --group dev
	touch $@
