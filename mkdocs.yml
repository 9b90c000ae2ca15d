site_name: jexpfam
site_description: Exponential families and GLMs on JAX, derived from three functions

theme:
  name: readthedocs

exclude_docs: |
  *.py
  __pycache__/

nav:
  - Home: index.md
  - Families:
      - concepts.md
      - families.md
      - declaring.md
      - integrals.md
      - tails.md
      - precision.md
  - Models:
      - glm.md
      - formulas.md
      - inference.md
      - likelihoods.md
      - networks.md
      - optimizers.md
      - mixtures.md
      - hmm.md
      - bayes.md
      - approximate.md
      - energy.md
      - plotting.md
      - saving.md
  - Speed:
      - scaling.md
      - performance.md
  - Reference:
      - coming-from.md
      - api.md
      - architecture.md

# Strict mode fails on these too.
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: google
            filters: ["!^_", "!^tree_(un)?flatten$"]
            inherited_members: true
            members_order: alphabetical
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false
