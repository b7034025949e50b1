PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
INSTALLED := .venv/.installed
JAVASCRIPT := tests/javascript

.PHONY: install chromium demo test lint bench

install: $(INSTALLED)

.venv/pyvenv.cfg: .python-version
	$(PYTHON) -m venv --clear .venv

$(INSTALLED): .venv/pyvenv.cfg pyproject.toml constraints.txt
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: $(INSTALLED)
	$(BIN)/python -m scripts.demo

# transformers.js's install scripts would download GPU libraries that the tests do not use.
$(JAVASCRIPT)/node_modules/.package-lock.json: $(JAVASCRIPT)/package-lock.json
	npm ci --prefix $(JAVASCRIPT) --ignore-scripts --no-audit --no-fund

# Installs Debian's package if run as root, as in a container. Elsewhere, install Chromium or set CHROMIUM.
chromium:
	@if [ -z "$$CHROMIUM" ] && ! command -v chromium >/dev/null; then \
		if [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null; then \
			apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends chromium; \
		else \
			echo "Chromium is not on PATH and CHROMIUM is not set, so the browser tests are skipped."; \
		fi; \
	fi

test: $(INSTALLED) $(JAVASCRIPT)/node_modules/.package-lock.json chromium
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(INSTALLED)
	$(BIN)/python -m bench
