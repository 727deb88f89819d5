PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
MINIMUM := $(VENV)/minimum

.PHONY: demo ring test minimum lint format soak fuzz bench bench-store dissector pcaps tshark chromium setup java

demo: setup  ## what repair buys on a long, lossy link, its loss from a capture, and the verdict on an incident
	$(BIN)/pubsub-udp demo

ring: $(INSTALLED)  ## a ring of five brokers on this machine, until Ctrl-C
	@$(BIN)/python -m tools.local_ring

# Many tests wait for the processes that they start, so one worker more than there are cores keeps all busy.
WORKERS ?= $(shell $(PYTHON) -c 'import os; print((os.cpu_count() or 1) + 1)')
test: setup tshark  ## lint, types, import rules, the oldest dependencies, and tests
	$(BIN)/python -m compileall -q pubsub_udp
	@$(MAKE) --no-print-directory --jobs 3 chromium lint minimum
	$(BIN)/pytest -q --numprocesses $(WORKERS) --maxprocesses 4 --dist loadgroup

# Python compiles only what the test imports, and without a cache Java writes no archive of Spark's classes.
minimum: setup  ## a smoke test on the oldest version that setup.cfg allows of each runtime dependency
	@if $(BIN)/python -c 'import sys; sys.exit(sys.version_info >= (3, 13))'; then \
		$(MAKE) --no-print-directory $(MINIMUM)/.installed && \
		TESTED_PYTHON=$(abspath $(MINIMUM))/bin/python PYTHONDONTWRITEBYTECODE= XDG_CACHE_HOME=/dev/null \
		$(BIN)/pytest -q --numprocesses 2 tests/test_smoke.py; \
	else echo "Skipped the oldest dependencies, which do not install on Python 3.13 or newer." >&2; fi

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(INSTALLED)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

SEEDS ?= 10000
soak: $(INSTALLED)  ## many seeds of the whole simulated system
	$(BIN)/python -m tools.soak --count $(SEEDS)

FUZZ_TARGETS ?= datagrams nodes filters pcap pcapng
FUZZ_SECONDS ?= 600
fuzz: $(INSTALLED)  ## each parser under atheris, which only this needs
	$(BIN)/python -m pip install --quiet --disable-pip-version-check atheris
	for target in $(FUZZ_TARGETS); do $(BIN)/python -m tools.fuzz.run $$target $(FUZZ_SECONDS) || exit 1; done

bench: $(INSTALLED)  ## beside NATS, ZeroMQ, Mosquitto and Zenoh; ROWS="cellular p99" picks rows. Bad links need root
	@for name in nats mosquitto ip nft ethtool; do sh tools/system_packages.sh $$name || exit 1; done
	$(BIN)/python -m tools.bench $(ROWS)

bench-store: $(INSTALLED)  ## the store and the ring, beside JetStream
	@sh tools/system_packages.sh nats
	$(BIN)/python -m tools.benchmark_store

dissector: $(INSTALLED)  ## the checkout's copy of the Wireshark dissector, which users load by its path
	$(BIN)/pubsub-udp dissector > tools/wireshark/pubsub_udp.lua

pcaps: $(INSTALLED)  ## the sample captures, recorded again
	$(BIN)/python -m tools.record_samples pcaps

tshark:
	@sh tools/system_packages.sh tshark || echo "Without tshark, the tests of the dissector are skipped." >&2

chromium:
	@sh tools/system_packages.sh chromium || echo "Without Chromium, the tests of the report in a browser are skipped." >&2

setup: java $(INSTALLED)

java:
	@sh tools/system_packages.sh java

$(INSTALLED): setup.cfg pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed; name one with: make PYTHON=python3.11")'
	@PYTHON=$(PYTHON) sh tools/system_packages.sh venv
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[analysis,dev]'
	touch $@

$(MINIMUM)/.installed: $(INSTALLED) tools/minimum_versions.py
	$(BIN)/python -m venv --clear --without-pip $(MINIMUM)
	$(BIN)/python -m tools.minimum_versions > $(MINIMUM)/constraints.txt
	$(BIN)/python -m pip --python $(MINIMUM)/bin/python install --quiet --disable-pip-version-check --no-compile \
		--constraint $(MINIMUM)/constraints.txt --editable '.[analysis]'
	touch $@
