PYTHON ?= python3
BIN := .venv/bin
export QNN_SDK_ROOT :=

.PHONY: demo quick test stacks lint benchmark pictures system-tools actionlint

demo: .venv/examples.installed
	$(BIN)/python examples/demo.py

quick: .venv/quick.installed
	$(BIN)/python -m pytest -n 2 -q tests/quick $(ARGS)

test: .venv/dev.installed node_modules/.package-lock.json system-tools actionlint
	PATH="$$PATH:$(CURDIR)/.venv/tools/bin" OMP_NUM_THREADS=1 \
		$(BIN)/python -m pytest -n 2 --dist loadgroup -q $(ARGS)

# ExecuTorch pins its torch. These are the oldest and the newest pair; `make test` runs one between.
# Each takes over 5 GB, so they stay out of CI and are deleted once their tests pass.
STACK_oldest := executorch==1.0.1 torch==2.9.1
STACK_newest := executorch==1.6.0 torch==2.15.0 tosa-tools==2026.5.0

stacks: stack-oldest stack-newest

# ExecuTorch 1.0 ignores QNN_SDK_ROOT, and downloads no SDK only if it believes it is being built.
stack-%: system-tools
	$(PYTHON) -m venv out/$@
	out/$@/bin/python -m pip install --quiet $(STACK_$*) transformers lxml --editable ".[quick]"
	PATH="$(CURDIR)/out/$@/bin:$$PATH" EXECUTORCH_BUILDING_WHEEL=1 OMP_NUM_THREADS=1 \
		out/$@/bin/python -m pytest -n 2 --dist loadgroup -q tests/exports $(ARGS)
	rm -r out/$@

lint: .venv/dev.installed node_modules/.package-lock.json
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	npm run --silent lint

benchmark: .venv/dev.installed system-tools
	$(BIN)/python benchmarks/run.py $(ARGS)

pictures: .venv/examples.installed
	$(BIN)/python docs/pictures.py

.venv/%.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	test $* = quick || $(BIN)/python -m pip install --quiet torch==2.13.0
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

node_modules/.package-lock.json: package-lock.json | system-tools
	npm ci --silent --no-audit --no-fund

system-tools:
	@sh .ci/install-system-tools

# Debian has no actionlint, so it comes from conda-forge unless it is on PATH.
actionlint: .venv/dev.installed
	@command -v actionlint >/dev/null || test -x .venv/tools/bin/actionlint \
		|| micromamba create --quiet --yes --prefix "$(CURDIR)/.venv/tools" -c conda-forge actionlint \
		|| { echo "The tests need actionlint, or micromamba to install it." >&2; exit 1; }
