PYTHON ?= $(shell for p in python3.15 python3.14 python3; do $$p -c '' 2>/dev/null && echo $$p && break; done)
PORT ?= 8000
BIN = .venv/bin
MANAGE = $(BIN)/python example_project/manage.py
SUDO = $(shell [ "$$(id -u)" = 0 ] || echo sudo)

.PHONY: demo test test-floors lint bench redis postgresql nginx

demo: .venv/base
	$(MANAGE) setup_demo
	$(MANAGE) runserver 127.0.0.1:$(PORT)

test: .venv/dev redis postgresql nginx
	$(BIN)/pytest $(ARGS)

# Django 5.2 has no django.tasks, and Celery's Redis broker needs a later redis-py.
test-floors: .venv/floors/installed redis postgresql nginx
	.venv/floors/bin/pytest --ignore tests/test_django_tasks.py --ignore tests/test_celery.py $(ARGS)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: .venv/bench redis postgresql
	$(BIN)/python -m benchmarks $(ARGS)

redis:
	@command -v redis-server >/dev/null || command -v valkey-server >/dev/null || { \
	  echo "Neither redis-server nor valkey-server is on PATH. Installing Redis."; \
	  if [ "$$(uname)" = Darwin ]; then brew install redis; \
	  else $(SUDO) apt-get update -qq && $(SUDO) apt-get install -y -qq redis-server; fi; }

postgresql:
	@$(PYTHON) -m tests.postgresql_programs || { \
	  echo "PostgreSQL's server was not found. Installing it."; \
	  if [ "$$(uname)" = Darwin ]; then brew install postgresql@17; \
	  else $(SUDO) apt-get update -qq && \
	    $(SUDO) env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq postgresql; fi; }

nginx:
	@PATH="$$PATH:/usr/sbin" command -v nginx >/dev/null || { \
	  echo "nginx was not found. Installing it."; \
	  if [ "$$(uname)" = Darwin ]; then brew install nginx; \
	  else $(SUDO) apt-get update -qq && $(SUDO) apt-get install -y -qq nginx; fi; }

.venv/base: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 14) or sys.exit("Python 3.14 or later is needed. Name it: make PYTHON=...")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --upgrade --editable .
	touch $@

.venv/dev .venv/bench: .venv/%: .venv/base
	$(BIN)/pip install --quiet --upgrade --editable ".[celery,drf,ninja]" --group $*
	touch $@

# A second environment, with the lowest version of each dependency that pyproject.toml allows, and
# with the older PostgreSQL driver.
.venv/floors/installed: pyproject.toml | .venv/base
	$(PYTHON) -m venv .venv/floors
	.venv/floors/bin/pip install --quiet --editable . --group test psycopg2-binary $$($(PYTHON) .ci/print_floors.py)
	touch $@
