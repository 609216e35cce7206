PYTHON ?= python3
JOBS ?= 3
FAULTS ?= 200
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt

.PHONY: install demo test lint kafka faults installs peers bench constraints

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) -e .
	touch $@

.venv/installed-dev: .venv/installed
	$(PIP) -e '.[dev]'
	touch $@

demo: install
	$(BIN)/clickloom demo

# The tests start hundreds of processes, which should not each compile the modules again.
test: .venv/installed-dev
	PYTHONDONTWRITEBYTECODE= OPENBLAS_NUM_THREADS=1 OMP_NUM_THREADS=1 \
		$(BIN)/python -m pytest -n $(JOBS) --dist loadgroup --no-loadscope-reorder

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

kafka: .venv/installed-dev
	$(BIN)/python -m infra.broker

faults: .venv/installed-dev
	$(BIN)/python -m tests.workers.cluster.faults --faults $(FAULTS)

installs:
	infra/installs.sh $(PYTHON)

# What the benchmarks compare with, kept apart from our own dependencies.
peers: .cache/peers/installed

.cache/peers/installed: benchmarks/peers.txt benchmarks/peers/pom.xml
	$(PYTHON) -m venv .cache/peers
	.cache/peers/bin/pip install --quiet --disable-pip-version-check -r benchmarks/peers.txt
	rm -rf .cache/peers/jars
	mvn -q -B -f benchmarks/peers/pom.xml -DoutputDirectory=$(CURDIR)/.cache/peers/jars \
		org.apache.maven.plugins:maven-dependency-plugin:3.11.0:copy-dependencies
	touch $@

# Rewrites the tables of docs/benchmarks.md, so give it an idle machine. NAMES picks benchmarks.
bench: .venv/installed-dev peers
	$(BIN)/python -m benchmarks --write $(NAMES)

constraints: .venv/installed-dev
	$(BIN)/python -m pip freeze --exclude-editable > constraints.txt
