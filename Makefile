PYTHON ?= python3
BIN := .venv/bin
export QNN_SDK_ROOT :=

.PHONY: demo quick test test-qnn stacks lint benchmark pictures system-tools

demo: .venv/examples.installed
	$(BIN)/python examples/demo.py

quick: .venv/quick.installed
	$(BIN)/python -m pytest -n 2 -q tests/quick $(ARGS)

# The tests start many processes. Where Python keeps no bytecode, each would compile us anew.
test: .venv/dev.installed node_modules/.package-lock.json system-tools
	$(BIN)/python -m compileall -q torchgraphviz
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadgroup -q $(ARGS)

# Qualcomm's libraries are under its own licence, so only a contributor who accepts that gets them.
QNN := $(CURDIR)/out/qnn

test-qnn: .venv/dev.installed $(QNN)/onnxruntime_qnn
	PYTHONPATH="$(QNN)" LD_LIBRARY_PATH="$(QNN)/onnxruntime_qnn" OMP_NUM_THREADS=1 \
		$(BIN)/python -m pytest -q tests/qnn $(ARGS)

$(QNN)/onnxruntime_qnn: | .venv/dev.installed
	@echo "This installs Qualcomm's onnxruntime-qnn into out/qnn. Its libraries are under Qualcomm's"
	@echo "own licence, Qualcomm_LICENSE.pdf in that wheel; docs/qualcomm.md sums it up."
	@test "$(ACCEPT_QNN_LICENCE)" = yes || { echo "To go on: make test-qnn ACCEPT_QNN_LICENCE=yes"; exit 1; }
	$(BIN)/python -m pip install --quiet --no-deps --target "$(QNN)" executorch==1.6.0 onnxruntime-qnn==2.7.0

# ExecuTorch pins its torch. These are the oldest and the newest pair; `make test` runs one between.
# Each takes over 5 GB, so they stay out of CI and are deleted once their tests pass.
STACK_oldest := executorch==1.0.1 torch==2.9.1
STACK_newest := executorch==1.6.0 torch==2.15.0 tosa-tools==2026.5.0

stacks: stack-oldest stack-newest

# ExecuTorch 1.0 ignores QNN_SDK_ROOT, and downloads no SDK only if it believes it is being built.
stack-%: system-tools
	$(PYTHON) -m venv out/$@
	out/$@/bin/python -m pip install --quiet $(STACK_$*) transformers lxml expecttest --editable ".[quick]"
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
	$(BIN)/python benchmarks/goals.py

pictures: .venv/dev.installed system-tools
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
