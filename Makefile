BIN := .venv/bin
CONDA := $(firstword $(shell for tool in micromamba mamba conda; do command -v $$tool || true; done))
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: setup study lab export test bench

setup: .venv/.ready

.venv/.ready: environment.yml pyproject.toml
ifdef CONDA
	test -x $(BIN)/python || $(CONDA) env create --yes --quiet --prefix $(CURDIR)/.venv --file environment.yml
else
	test -x $(BIN)/python || python3 -m venv .venv
endif
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	$(BIN)/python -m pip show --quiet en_core_web_sm || $(BIN)/python -m spacy download en_core_web_sm
	touch $@

study: setup
	$(BIN)/genecis-study run

lab: setup
	$(BIN)/jupyter lab nbs/index.ipynb

export: setup
	$(BIN)/ruff format --quiet nbs tests benchmarks
	$(BIN)/nbdev_clean
	$(BIN)/nbdev_export

test: setup
	$(BIN)/ruff check nbs tests benchmarks
	$(BIN)/ruff format --check nbs tests benchmarks
	$(BIN)/mypy
	$(BIN)/pytest -q tests/test_exports.py
	$(BIN)/nbdev_test --n_workers 0
	$(BIN)/pytest -q --ignore tests/test_exports.py

bench: setup
	$(BIN)/python benchmarks/mining.py
	$(BIN)/python benchmarks/search.py
	$(BIN)/python benchmarks/compose.py
