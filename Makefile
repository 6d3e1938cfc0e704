PYTHON ?= python3
BIN := .venv/bin
# Hundreds of tests start a Python, and each would compile the plugin again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint test-slow bench

demo: .venv/demo.installed
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m fixtures.demo

test: .venv/test.installed
	$(BIN)/pytest -n auto -m "not slow" --ignore tests/frameworks

lint: .venv/test.installed .venv/lint.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The frameworks have an environment of their own, because they slow every start of pytest.
# The audit of each application in the corpus, the field reports and the exhaustive searches are left
# to .ci/matrix. The helpdesk has two workers of its own. Its bugs run on fakeredis, because beside a
# real connection it takes real time to tell that a call is stuck.
test-slow: .venv/test.installed .venv/lint.installed .venv-frameworks/installed
	npm install --no-audit --no-fund --no-package-lock --prefix tests/transports/server/node
	$(BIN)/pytest -n auto -m slow --ignore tests/frameworks --ignore tests/test_docs.py \
		--deselect tests/audit/test_policies.py::test_recovers_ \
		--ignore tests/verify/test_field.py --ignore tests/verify/test_exhaustive.py \
		--ignore tests/verify/test_helpdesk.py
	$(BIN)/pytest tests/verify/test_helpdesk.py -k "not each_bug"
	env -u LLMFAULT_TEST_REDIS $(BIN)/pytest tests/verify/test_helpdesk.py -k each_bug
	.venv-frameworks/bin/pytest -n auto tests/frameworks tests/test_docs.py

bench: .venv/test.installed .venv-llmock/installed .venv-aider/installed .venv-lightrag/installed \
		.venv-commands/installed .venv-translator/installed
	$(BIN)/python -m benchmarks

define new_environment
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet "pip>=25.1"
endef

.venv/created:
	$(new_environment)
	touch $@

.venv/%.installed: pyproject.toml .venv/created
	$(BIN)/python -m pip install --quiet --editable . --group $*
	touch $@

.venv-frameworks/installed: pyproject.toml
	$(new_environment)
	$(@D)/bin/python -m pip install --quiet --editable . --group frameworks
	touch $@

.venv-llmock/installed:
	$(new_environment)
	$(@D)/bin/python -m pip install --quiet llmock==0.2.2 openai pybreaker pytest
	touch $@

# An application to audit, with the plugin's dependencies, all as they were on one day.
# aider does not run on Python 3.13 or later.
define install_application
	$(BIN)/uv venv --quiet --clear --no-project --python ">=3.11,<3.13" $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) --compile-bytecode --exclude-newer 2027-01-01 \
		--requirement pyproject.toml $(1)
	touch $@
endef

.venv-aider/installed: pyproject.toml | .venv/test.installed
	$(call install_application,aider-chat==0.86.2)

.venv-lightrag/installed: pyproject.toml | .venv/test.installed
	$(call install_application,lightrag-hku==1.5.7 openai)

.venv-commands/installed: pyproject.toml | .venv/test.installed
	$(call install_application,shell-gpt==1.5.1 click "smolagents[openai]==1.26.0")

.venv-translator/installed: pyproject.toml | .venv/test.installed
	$(call install_application,gpt-po-translator==2.0.4)
