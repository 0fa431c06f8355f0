# The hooks use the checkout's environment, so run `make setup` first.
repos:
  - repo: local
    hooks:
      - id: export
        name: format, clean and export the notebooks
        entry: make export
        language: system
        pass_filenames: false
        files: ^(nbs|genecis_study|tests|benchmarks|scripts)/
      - id: ruff
        name: ruff
        entry: .venv/bin/ruff check
        language: system
        files: ^(nbs|tests|benchmarks|scripts)/.*\.(py|ipynb)$
