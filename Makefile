PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The release that the tests and the published figures use; any from 2.6 works.
TORCH ?= torch==2.13.0
# The oldest and the newest release that we support.
TORCH_NPU := 2.6.0 2.14.0
LOWEST ?= $(VENV)-lowest
TESTS ?= -n 2 --dist loadfile --no-loadscope-reorder --durations 25

.PHONY: demo tune test test-slow test-long test-ci test-all docs test-lowest device-check hollow msaccucmp wheels lint install benchmarks benchmarks-long lint-tree

demo: $(VENV)/.plain
	$(BIN)/fusebench run sana-video

tune: $(VENV)/.runtimes
	$(BIN)/fusebench tune sana-video --set tune.budget_s=150

# It installs nothing, since a working torch and torch_npu must be left alone. DEVICE=npu:1 chooses a device.
device-check:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m tests.device_check $(if $(DEVICE),--device $(DEVICE))

install: $(VENV)/.dev

# The tests start hundreds of processes, and under PYTHONDONTWRITEBYTECODE each would compile our source anew.
test: MARKS = not slow and not long
test-slow: MARKS = slow and not long
test-long: MARKS = long
test-ci: MARKS = not long
test test-slow test-long test-ci test-all: $(VENV)/.dev
	$(BIN)/python -m compileall -q src flows tasks tests/standins tests/autofuse tests/hollow
	$(BIN)/pytest $(TESTS) -m "$(MARKS)"

docs: $(VENV)/.dev
	$(BIN)/python -m tests.reference

# CI's tests, with each dependency but torch at its lower bound. Those releases need Python 3.10 or 3.11.
# The runtimes' lower bounds are the releases that CI has, and they need a newer protobuf than ours.
# What Prefect depends on raises the bounds of starlette and typing-extensions.
test-lowest:
	$(PYTHON) -m venv $(LOWEST)
	grep -v '^serving' pyproject.toml | grep -oE '"[A-Za-z0-9_.-]+(\[[a-z]+\])?>=[0-9.]+[^"]*' \
		| sed -E 's/"|\[.*\]|,<[0-9.]+//g; s/>=/==/' \
		| grep -vE '^(torch|setuptools|import-linter|starlette|typing-extensions)==' > $(LOWEST)/lowest.txt
	$(LOWEST)/bin/pip install --quiet -c $(LOWEST)/lowest.txt "$(TORCH)" -e ".[test,hub,int8,sana,tf,postgres]"
	$(LOWEST)/bin/python -m compileall -q src flows tasks tests/standins tests/autofuse tests/hollow
	$(LOWEST)/bin/pytest $(TESTS) -m "not long"

# The real torch_npu and a hollow CANN, in build/hollow. The tests would otherwise prepare them at first use.
hollow: $(VENV)/.dev
	$(BIN)/python tests/hollow/prepare.py

# The tests compare `convert` with the vendor's tool, which is installed apart.
msaccucmp: build/mindstudio-probe
build/mindstudio-probe: | $(VENV)/.dev
	$(BIN)/pip install --quiet --no-deps --target $@ mindstudio-probe==26.2.0

# The tests read these wheels of torch_npu. They are never installed.
wheels: $(VENV)/.dev
	for release in $(TORCH_NPU); do \
		$(BIN)/pip download --quiet --no-deps --only-binary :all: --python-version 3.11 \
			-d build/wheels torch_npu==$$release || exit; \
	done

lint: $(VENV)/.dev lint-tree
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p fusebench
	PYTHONPATH=build/lint $(BIN)/lint-imports

benchmarks-long: LONG = --long
benchmarks benchmarks-long: $(VENV)/.dev
	$(PYTHON) -m venv $(VENV)-peer
	$(VENV)-peer/bin/pip install --quiet msprof-analyze==26.2.0
	$(BIN)/python benchmarks/run_all.py --peer $(VENV)-peer $(LONG)

# mypy and import-linter need the package as the one tree that the wheel installs.
lint-tree:
	@mkdir -p build/lint/fusebench
	@find build/lint/fusebench -maxdepth 1 -type l ! -exec test -e {} \; -delete
	@for part in src/fusebench/* flows tasks configs deployments; do ln -sfn "$(CURDIR)/$$part" "build/lint/fusebench/$${part##*/}"; done

$(VENV)/.plain: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$(TORCH)" -e .
	touch $@

$(VENV)/.runtimes: $(VENV)/.plain
	$(BIN)/pip install --quiet "$(TORCH)" -e ".[onnxruntime,openvino]"
	touch $@

$(VENV)/.dev: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$(TORCH)" -e ".[dev,hub,int8,onnxruntime,openvino,sana,tf,postgres]"
	touch $@ $(VENV)/.plain $(VENV)/.runtimes
