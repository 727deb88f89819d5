PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
MINIMUM := $(VENV)/minimum
MQTT_JS := examples/dashboard/node_modules/mqtt/dist/mqtt.min.js
# pip leaves the compiling to `make compile`, which does it again only when the source has changed.
PLAIN := PUBSUB_UDP_FORM=plain
COMPILED := PUBSUB_UDP_FORM=compiled
PIP = $(PLAIN) DIST_EXTRA_CONFIG=$(abspath tools/uncompressed_wheels.cfg) $(BIN)/python -m pip --quiet --disable-pip-version-check

# The tests start hundreds of processes, and without bytecode each would compile its modules again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo ring quick test test-long test-plain plain-pass compile compiler bytecode minimum lint format soak fuzz bench bench-store bench-spool bench-groups dissector pcaps pictures test-programs setup java

demo: setup  ## what repair buys on a long, lossy link, its loss from a capture, and the verdict on an incident
	$(BIN)/pubsub-udp demo

ring: $(INSTALLED)  ## a ring of five brokers on this machine, until Ctrl-C
	@$(BIN)/python -m tools.local_ring

# Many tests wait for the processes that they start, so it takes two workers to keep a core busy.
WORKERS ?= $(shell $(PYTHON) -c 'import os; print(2 * (os.cpu_count() or 1))')
PYTEST = $(BIN)/pytest -q --numprocesses $(WORKERS) --maxprocesses 4 --dist loadgroup
# The installations run side by side, and leave it to Python to compile the few modules that the tests import.
test: java $(BIN)/pip compiler  ## lint, types, import rules, and tests of both forms
	@$(MAKE) --no-print-directory --jobs 4 INSTALL_OPTIONS=--no-compile compile plain-pass
	$(COMPILED) $(PYTEST) -m 'not plain_only and not long'

# These tests need no compiled core, so they run while the compiler is still at work.
plain-pass: lint test-programs bytecode
	$(PLAIN) $(PYTEST) -m 'plain_only or both_forms'

# Few of these tests wait, and each further worker would collect all tests again.
quick: WORKERS = auto
quick: $(INSTALLED)  ## ruff, and a sample of nearly every test file in plain Python, in about a minute
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(PLAIN) $(PYTEST) -m quick

test-long: setup compile test-programs  ## the tests for which `make test` has no time
	$(COMPILED) $(PYTEST) -m 'long and not plain_only'

test-plain: setup test-programs  ## all tests in plain Python
	$(PLAIN) $(PYTEST)

compile: $(INSTALLED) | compiler  ## the compiled core, unless it is up to date
	@$(COMPILED) $(BIN)/python -c 'from pubsub_udp import compiled; exit(not compiled.is_in_use())' \
		|| $(COMPILED) $(BIN)/python -W ignore setup.py --quiet build_ext --inplace

# pytest caches the test modules as it collects them. Otherwise all its workers would compile them at once.
bytecode: $(INSTALLED)
	$(BIN)/python -m compileall -q pubsub_udp
	@$(PLAIN) $(BIN)/pytest --collect-only >/dev/null || true  # The run itself reports any error.

minimum: java $(BIN)/pip  ## a smoke test on the oldest version that setup.cfg allows of each runtime dependency
ifeq ($(shell $(firstword $(wildcard $(BIN)/python) $(PYTHON)) -c 'import sys; print(sys.version_info < (3, 13))'),True)
minimum: $(MINIMUM)/.installed
	$(PLAIN) TESTED_PYTHON=$(abspath $(MINIMUM))/bin/python $(BIN)/pytest -q tests/test_smoke.py
else
	@echo "Skipped the oldest dependencies, which do not install on Python 3.13 or newer." >&2
endif

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(INSTALLED)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

SEEDS ?= 20000
soak: compile  ## many seeds of the whole simulated system
	$(BIN)/python -m tools.soak --count $(SEEDS)

FUZZ_TARGETS ?= datagrams nodes mqtt filters pcap pcapng
FUZZ_SECONDS ?= 600
fuzz: $(INSTALLED)  ## each parser under atheris, which only this needs
	$(PIP) install atheris
	for target in $(FUZZ_TARGETS); do $(PLAIN) $(BIN)/python -m tools.fuzz.run $$target $(FUZZ_SECONDS) || exit 1; done

bench: compile  ## beside NATS, ZeroMQ, Mosquitto and Zenoh; ROWS="cellular p99" picks rows. Bad links need root
	@for name in nats mosquitto ip nft ethtool; do sh tools/system_packages.sh $$name || exit 1; done
	$(BIN)/python -m tools.bench $(ROWS)

bench-store: compile  ## the store and the ring, beside JetStream
	@sh tools/system_packages.sh nats
	$(BIN)/python -m tools.benchmark_store

bench-spool: compile  ## publishing into a spool
	$(BIN)/python -m tools.benchmark_spool

bench-groups: compile  ## a durable group, beside a JetStream pull consumer
	@sh tools/system_packages.sh nats
	$(BIN)/python -m tools.benchmark_groups

dissector: $(INSTALLED)  ## the checkout's copy of the Wireshark dissector, which users load by its path
	$(BIN)/pubsub-udp dissector > tools/wireshark/pubsub_udp.lua

pcaps: $(INSTALLED)  ## the sample captures, recorded again
	$(BIN)/python -m tools.record_samples pcaps

pictures: compile test-programs  ## the manual's pictures. The plot needs root, and the programs of `make bench`
	$(BIN)/python -m tools.screenshot_report docs/report.png
	$(BIN)/python -m tools.bench loss-0 --plot docs/latency.png

test-programs:
	@sh tools/system_packages.sh tshark || echo "Without tshark, the tests of the dissector are skipped." >&2
	@sh tools/system_packages.sh tcpdump || echo "Without tcpdump, the test of one guide is skipped." >&2
	@sh tools/system_packages.sh chromium || echo "Without Chromium, the tests of the report in a browser are skipped." >&2
	@sh tools/system_packages.sh mosquitto_clients || echo "Without mosquitto_pub, the tests with it are skipped." >&2
	@$(MAKE) --no-print-directory $(MQTT_JS) || echo "Without MQTT.js, the tests of the dashboard are skipped." >&2

$(MQTT_JS): examples/dashboard/package.json
	@sh tools/system_packages.sh npm
	cd examples/dashboard && npm install --loglevel error
	touch $@

setup: java $(INSTALLED)

java:
	@sh tools/system_packages.sh java

compiler:
	@PYTHON=$(PYTHON) sh tools/system_packages.sh compiler

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed; name one with: make PYTHON=python3.11")'
	@PYTHON=$(PYTHON) sh tools/system_packages.sh venv
	$(PYTHON) -m venv $(VENV)

$(INSTALLED): setup.cfg pyproject.toml | $(BIN)/pip
	$(PIP) install --use-pep517 $(INSTALL_OPTIONS) --editable '.[analysis,dev]'
	touch $@

$(MINIMUM)/.dependencies: setup.cfg tools/minimum_versions.py | $(BIN)/pip
	$(BIN)/python -m venv --clear --without-pip $(MINIMUM)
	$(BIN)/python -m tools.minimum_versions > $(MINIMUM)/constraints.txt
	$(PIP) --python $(MINIMUM)/bin/python install --no-compile --requirement $(MINIMUM)/constraints.txt
	touch $@

# This waits for the other installation, because both write pubsub_udp.egg-info.
$(MINIMUM)/.installed: $(MINIMUM)/.dependencies $(INSTALLED)
	$(PIP) --python $(MINIMUM)/bin/python install --no-compile \
		--constraint $(MINIMUM)/constraints.txt --editable '.[analysis]'
	touch $@
