BIN := .venv/bin
CONDA := $(firstword $(shell for tool in micromamba mamba conda; do command -v $$tool || true; done))
PYTHON_VERSION := $(shell cat .python-version)
PYTHON := $(firstword $(shell for name in python$(PYTHON_VERSION) python3; do command -v $$name || true; done))
IS_NEW_ENOUGH := -c 'import sys; sys.exit(sys.version_info < ($(shell tr . , < .python-version)))'
READY := .venv/.ready-$(PYTHON_VERSION)
SOURCES := nbs tests benchmarks scripts docs
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: setup study lab export outputs test bench site

setup: $(READY)

$(READY): environment.yml pyproject.toml
ifndef CONDA
	@$(BIN)/python $(IS_NEW_ENOUGH) 2>/dev/null || $(PYTHON) $(IS_NEW_ENOUGH) || \
		{ echo "This needs Python $(PYTHON_VERSION) or later, or micromamba, mamba or conda." >&2; exit 1; }
endif
# An environment of an older Python is replaced.
	$(BIN)/python $(IS_NEW_ENOUGH) 2>/dev/null || rm -rf .venv
ifdef CONDA
	test -x $(BIN)/python || $(CONDA) env create --yes --quiet --prefix $(CURDIR)/.venv --file environment.yml
else
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
endif
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	ln -sf nbdev-test $(BIN)/nbdev_test
	$(BIN)/python scripts/install_spacy_model.py $(CONDA)
	touch $@

study: setup
	$(BIN)/genecis-study run

# The whole checkout is JupyterLab's root, so that runs/, figures/ and docs/ can be opened too.
lab: setup
	$(BIN)/jupyter lab --ServerApp.root_dir="$(CURDIR)" --LabApp.default_url=/lab/tree/nbs/index.ipynb $(LAB_OPTIONS)

export: setup
	$(BIN)/ruff format --quiet $(SOURCES)
	$(BIN)/nbdev-clean
	$(BIN)/nbdev-export

# Stores the demo's outputs in the numbered notebooks, so that they can be read without running.
outputs: export
	$(BIN)/python scripts/store_outputs.py
	$(BIN)/nbdev-clean

test: setup
	$(BIN)/ruff check $(SOURCES)
	$(BIN)/ruff format --check $(SOURCES)
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/pytest -q tests/test_exports.py
	OMP_NUM_THREADS=1 $(BIN)/nbdev_test --n-workers 2
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile --ignore tests/test_exports.py

bench: setup
	$(BIN)/python benchmarks/peers.py $(if $(DATA),--data "$(DATA)")
	$(BIN)/python benchmarks/scale.py $(if $(DATA),--data "$(DATA)")

# Without quarto, nbdev would install it with sudo.
site: setup
	@command -v quarto >/dev/null || { echo "The site needs quarto on PATH: conda install -c conda-forge quarto" >&2; exit 1; }
	$(BIN)/nbdev-docs
