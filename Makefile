# Each target makes its own environment in .venv, and installs again only when its inputs change.
# To choose the interpreter: make test PYTHON=/path/to/python

VENV := .venv
BIN := $(VENV)/bin
PYTHONS := $(or $(PYTHON),python3 python3.14 python3.13 python3.12 python3.11 python)
IS_RECENT := -c 'import sys; sys.exit(sys.version_info < (3, 11))'
PIP := $(BIN)/python -m pip --disable-pip-version-check --quiet
PYTEST := $(BIN)/python -m pytest --dist loadgroup
PROMTOOL := promtool
SPARK := 4.1.4

# uv compiles nothing ahead, and tests start hundreds of processes that would each compile anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help demo test test-long test-spark lint alerts bench bench-docs bench-parts
.PHONY: chaos soak simulate faults-consumers faults-spark cluster pins
.NOTPARALLEL:

help:
	@echo 'make demo     load real flights, run a Spark pipeline and query it'
	@echo 'make test     run the linters, and all tests but the long ones'
	@echo 'make test-long run those'
	@echo 'make test-spark'
	@echo '              run all tests of Spark on the release $(SPARK), or that of SPARK=...'
	@echo 'make lint     run the linters alone'
	@echo 'make alerts   check and test the alert rules, with promtool from PATH'
	@echo 'make bench    measure newsreel beside Kafka, NATS and others'
	@echo 'make bench-docs, make bench-parts'
	@echo '              put those results in the docs; measure failover, ingest and more'
	@echo 'make simulate run 10,000 seeds of the simulator'
	@echo 'make chaos    break a real cluster for 20 minutes, and check it; needs root'
	@echo 'make soak     run a mixed workload for an hour, and check that nothing grows'
	@echo 'make faults-consumers, make faults-spark'
	@echo '              kill processes under a long run, and check its results'
	@echo 'make cluster  run etcd and three brokers on loopback'
	@echo 'make pins     write the versions in $(VENV) to constraints.txt'

demo: $(VENV)/.installed-all
	@$(BIN)/newsreel demo

# Three workers fill two cores, since tests often wait for a lease or a server.
test: lint
	$(PYTEST) --numprocesses 3 -m 'not long' $(PYTEST_ARGS)

test-long: $(VENV)/.installed-dev
	$(PYTEST) --numprocesses 2 -m long $(PYTEST_ARGS)

test-spark: $(VENV)/.installed-dev
	$(BIN)/python -m tests.harness.older_spark $(SPARK) \
		--ignore tests/spark/jvm/test_older_releases.py $(or $(PYTEST_ARGS),tests/spark)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

alerts:
	$(PROMTOOL) check rules deploy/prometheus/alerts.yaml
	$(PROMTOOL) test rules deploy/prometheus/alerts_test.yaml

bench: $(VENV)/.installed-bench
	@$(BIN)/python -m benchmarks.peers $(BENCH_ARGS)

bench-docs: $(VENV)/.installed-bench
	@$(BIN)/python -m benchmarks.publish $(BENCH_ARGS)

bench-parts: $(VENV)/.installed-dev
	@$(BIN)/python -m benchmarks $(BENCH_ARGS)

simulate: $(VENV)/.installed-dev
	@$(BIN)/python -m tests.harness.simulation --seeds 10000 $(SIMULATE_ARGS)

chaos: $(VENV)/.installed-dev
	@$(BIN)/python -m tests.harness.chaos --minutes 20 $(CHAOS_ARGS)

soak: $(VENV)/.installed-dev
	@$(BIN)/python -m tests.harness.soak --minutes 60 $(SOAK_ARGS)

faults-consumers: $(VENV)/.installed-dev
	@$(BIN)/python -m tests.harness.consumer_faults $(FAULTS_ARGS)

faults-spark: $(VENV)/.installed-dev
	@$(BIN)/python -m tests.harness.spark_cluster $(FAULTS_ARGS)

cluster: $(VENV)/.installed-all
	@$(BIN)/python -m newsreel.testing

pins: $(VENV)/.created
	$(BIN)/python -m pip list --format=freeze --exclude-editable \
		--exclude pip --exclude setuptools --exclude wheel > constraints.txt

# uv is several times faster, but does not know of a mirror that only pip was told about.
$(VENV)/.installed-%: INSTALL = install --constraint constraints.txt --editable '.[$*]'
$(VENV)/.installed-%: pyproject.toml constraints.txt $(VENV)/.created
	@echo 'Installing newsreel[$*] into $(VENV). The first time takes a minute or more.' >&2
	@$(PIP) install --constraint constraints.txt uv
	@$(BIN)/uv pip $(INSTALL) --quiet --system-certs --python $(BIN)/python || $(PIP) $(INSTALL)
	@touch $@

$(VENV)/.created:
	@$(BIN)/python $(IS_RECENT) 2>/dev/null && $(PIP) --version >/dev/null 2>&1 && exit 0; \
	for python in $(PYTHONS); do \
		"$$python" $(IS_RECENT) 2>/dev/null || continue; \
		"$$python" -m venv $(VENV) && exit 0; \
		echo "error: $$python cannot make $(VENV). On Debian or Ubuntu, install python3-venv." >&2; \
		exit 1; \
	done; \
	echo 'error: newsreel needs Python 3.11 or later, and none of these is: $(PYTHONS).' >&2; \
	echo 'Install one, or name it: make $(MAKECMDGOALS) PYTHON=/path/to/python' >&2; \
	exit 1
	@touch $@
