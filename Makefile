PYTHON ?= python3
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)

.PHONY: demo test test-slow lint compare bench accelerator

demo: .venv/.core
	$(BIN)/minillm train --out checkpoints/demo
	@echo; echo "A sample:"
	@$(BIN)/minillm generate checkpoints/demo --prompt "The" --temperature 0.8 --seed 0
	@echo; echo "Try next:"
	@echo "  source $(BIN)/activate"
	@echo "  minillm predict checkpoints/demo --prompt 'The return value of the'"
	@echo "  minillm train --data YOUR_FILE_OR_FOLDER --out checkpoints/mine"
	@echo "Then read docs/guide.md."

test: .venv/.dev
	$(BIN)/pytest -n 2

test-slow: .venv/.dev
	$(BIN)/pytest -n 2 -m slow

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

compare: .venv/.dev .venv/.compare
	$(BIN)/pytest -n 2 -m compare

bench: .venv/.compare
	$(BIN)/python -m benchmarks.speed $(ARGS)

accelerator: .venv/.core
	$(BIN)/python -m benchmarks.accelerator $(ARGS)

.venv/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "minillm needs Python 3.11 or later: make PYTHON=python3.11 ...")'
	$(PYTHON) -m venv .venv

# Each stamp records that one set of dependencies is installed.
.venv/.core .venv/.dev .venv/.compare: .venv/.%: pyproject.toml | .venv/pyvenv.cfg
	$(BIN)/python -m pip install --quiet -e '.$(if $(filter core,$*),,[$*])'
	@touch $@
