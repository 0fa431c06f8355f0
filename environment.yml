name: genecis_study
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.14,<3.15 # Ray has no build for 3.15
  - pip
  # spaCy's model is not listed: with its dependencies, conda-forge solves it to an old version. `make setup` adds it.
  - pip:
      - -e .[dev]
