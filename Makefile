PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The release that the tests and the published figures use; any from 2.6 works.
TORCH ?= torch==2.13.0

.PHONY: demo test lint install benchmarks lint-tree

demo: $(VENV)/.plain
	$(BIN)/fusebench run sana-video

install: $(VENV)/.dev

test: $(VENV)/.dev
	$(BIN)/pytest -n 2 --dist loadfile

lint: $(VENV)/.dev lint-tree
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p fusebench
	PYTHONPATH=build/lint $(BIN)/lint-imports

benchmarks: $(VENV)/.dev
	$(PYTHON) -m venv $(VENV)-peer
	$(VENV)-peer/bin/pip install --quiet msprof-analyze==26.2.0
	$(BIN)/python benchmarks/run_all.py --peer $(VENV)-peer

# mypy and import-linter need the package as the one tree that the wheel installs.
lint-tree:
	@mkdir -p build/lint/fusebench
	@find build/lint/fusebench -maxdepth 1 -type l ! -exec test -e {} \; -delete
	@for part in src/fusebench/* flows tasks configs deployments; do ln -sfn "$(CURDIR)/$$part" "build/lint/fusebench/$${part##*/}"; done

$(VENV)/.plain: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$(TORCH)" -e .
	touch $@

$(VENV)/.dev: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$(TORCH)" -e ".[dev,hub,sana,tf,postgres]"
	touch $@ $(VENV)/.plain
