BIN := .venv/bin
CONDA := $(firstword $(shell for tool in micromamba mamba conda; do command -v $$tool || true; done))
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: setup study lab export test bench site

setup: .venv/.ready

# In pip's usual editable mode, a folder called genecis_study in the working folder would hide the package.
.venv/.ready: environment.yml pyproject.toml
ifdef CONDA
	test -x $(BIN)/python || $(CONDA) env create --yes --quiet --prefix $(CURDIR)/.venv --file environment.yml
else
	test -x $(BIN)/python || python3 -m venv .venv
endif
	$(BIN)/python -m pip install --quiet --editable '.[dev]' --config-settings editable_mode=compat
	$(BIN)/python -c 'from genecis_study.mining.tagger import model_folder; model_folder()'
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
	OMP_NUM_THREADS=1 $(BIN)/nbdev_test --n_workers 2
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile --ignore tests/test_exports.py

bench: setup
	$(BIN)/python benchmarks/peers.py $(if $(DATA),--data "$(DATA)")
	$(BIN)/python benchmarks/scale.py $(if $(DATA),--data "$(DATA)")

# Without quarto, nbdev would install it with sudo.
site: setup
	@command -v quarto >/dev/null || { echo "The site needs quarto on PATH: conda install -c conda-forge quarto" >&2; exit 1; }
	$(BIN)/nbdev_docs
