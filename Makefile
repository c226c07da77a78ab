# Every target sets up what it needs: `wheel` and `integrations` in build/, and the others in .venv.
PYTHON ?= python3
PYTHON312 ?= python3.12
# The GPUs that `wheel` builds for. Compute capability 8.6 runs the code of 8.0.
ARCHITECTURES := 7.5;8.0;8.9;9.0;12.0
# The Megatron-Core of `integrations`. The oldest one that magi serves is in constraints.txt, for `test`.
MEGATRON ?= 0.21.0
# Likewise its transformers, and the tests of that adapter which it repeats.
TRANSFORMERS ?= 5.27.1
TRANSFORMERS_TESTS := $(patsubst %,tests/extensions/test_transformers%,.py _errors.py _hybrid.py _router.py _sparse*.py _trainer.py)
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt
INTEGRATIONS := build/integrations/bin
EXTRAS := plot transformers diffusers torchao megatron torchtitan
override CMAKE_ARGS := -DMAGI_STRICT=ON $(CMAKE_ARGS)
export CMAKE_ARGS

.PHONY: demo test integrations lint build wheel clean

demo: build
	$(BIN)/torchrun --nproc-per-node 2 \
		--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 examples/train.py $(ARGS)

# Many tests start eight ranks, so two at a time fill most machines.
test: build
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(ARGS)

# These libraries get an environment of their own, since they need another Python and other versions of four packages.
# It has only magi's dependencies: magi itself comes from this folder, with the libraries that `build` has compiled.
# uv compiles no bytecode, so Python must be allowed to, or every process would compile these libraries again.
integrations: build $(INTEGRATIONS)/uv
	grep -vE '^(datasets|megatron-core|transformers|triton)==' constraints.txt | $(INTEGRATIONS)/uv pip install \
		--python $(INTEGRATIONS)/python --constraint - --requirement pyproject.toml $(EXTRAS:%=--extra %) \
		megatron-core==$(MEGATRON) transformers==$(TRANSFORMERS) hypothesis markdown-it-py peft pytest pytest-xdist
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= PYTHONPATH="$(CURDIR):$(CURDIR)/extensions" \
		$(INTEGRATIONS)/python -m pytest --numprocesses 2 --dist loadfile \
		--override-ini testpaths="tests/integrations tests/extensions/test_megatron*.py $(TRANSFORMERS_TESTS)" $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/mypy benchmarks/collectives.py
	find csrc tests/emulator -type f \( -name '*.cu' -o -name '*.cuh' -o -name '*.cpp' -o -name '*.h' \) \
		-exec $(BIN)/clang-format --dry-run --Werror {} +
	$(BIN)/lint-imports --no-logo

# Ninja knows what has changed, so this always asks it.
build: .venv/installed
	$(BIN)/python setup.py --quiet build_ext --inplace

# Makes the source archive, then the wheel from that alone.
wheel:
	$(PYTHON) -m venv build/packager
	build/packager/bin/python -m pip install --constraint constraints.txt build
	rm -rf dist *.egg-info
	TORCH_CUDA_ARCH_LIST="$(ARCHITECTURES)" build/packager/bin/python -m build

# The build tools live in .venv, so that the install and later builds share their objects.
# flash-attn, without its CUDA, gets a folder that only its own tests search: other libraries would try to use it.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) setuptools wheel cmake apache-tvm-ffi
	$(INSTALL) ninja $$($(BIN)/python -c 'import setup; print(*setup.nvshmem_wheel())')
	$(INSTALL) --no-build-isolation --editable '.[plot,examples,transformers,megatron,dev]'
	FLASH_ATTENTION_FORCE_BUILD=TRUE FLASH_ATTENTION_SKIP_CUDA_BUILD=TRUE \
		$(INSTALL) --no-build-isolation --no-cache-dir --no-deps --upgrade --target .venv/flash-attn flash-attn
	touch $@

$(INTEGRATIONS)/uv:
	$(PYTHON312) -m venv build/integrations
	$(INTEGRATIONS)/python -m pip install --constraint constraints.txt uv

clean:
	rm -rf build dist magi/lib
