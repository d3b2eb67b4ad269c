PYTHON ?= python3
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)

.PHONY: demo test test-slow lint compare bench accelerator gpu-compile

demo: .venv/.core
	$(BIN)/minillm train --out checkpoints/demo
	@echo; echo "Or try:"
	@echo "  source $(BIN)/activate"
	@echo "  minillm predict checkpoints/demo --prompt 'The return value of the'"
	@echo "  minillm train --data YOUR_FILE_OR_FOLDER --out checkpoints/mine"
	@echo "Then read docs/guide.md."

test: .venv/.dev
	$(BIN)/pytest -n 2 --dist loadfile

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

gpu-compile: .venv/.gpu-compiler
	@JAX_PLATFORMS=cpu PYTHONPATH=.venv/gpu-compiler $(BIN)/python -m benchmarks.gpu_compile $(ARGS)

# XLA's CUDA compiler, 850 MB, in a folder that nothing else imports from.
.venv/.gpu-compiler: .venv/.core
	@version=$$($(BIN)/python -c 'import jaxlib.version as v; print(v.__version__)'); \
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target .venv/gpu-compiler \
		jax-cuda13-plugin==$$version jax-cuda13-pjrt==$$version \
		nvidia-cuda-nvcc nvidia-nvvm nvidia-cuda-runtime nvidia-nvjitlink nvidia-cuda-crt >&2
	@touch $@

.venv/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "minillm needs Python 3.11 or later: make PYTHON=python3.11 ...")'
	@$(PYTHON) -m venv .venv

# Each stamp records that one set of dependencies is installed.
.venv/.core .venv/.dev .venv/.compare: .venv/.%: pyproject.toml | .venv/pyvenv.cfg
	@echo "Installing the $* packages into .venv" >&2
	@$(BIN)/python -m pip install --quiet -e '.$(if $(filter core,$*),,[$*])' >&2
	@touch $@
