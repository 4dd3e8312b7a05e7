site_name: mfshrink
site_description: Linear shrinkage and smoothing without forming the smoother matrix
theme: readthedocs
# The areas' tables are parts of benchmarks.md, not pages.
exclude_docs: |
  benchmarks/
  *.py
  __pycache__/
hooks: [docs/hooks.py]
nav:
  - index.md
  - tutorial.md
  - Regression: [ridge.md, additive.md, families.md, filters.md]
  - Smoothing: [series.md, seasons.md, noise.md, grids.md, circulant.md, graphs.md]
  - Reading a fit: [spectrum.md, expression.md, mathematics.md]
  - Large problems: [operators.md, devices.md, cluster.md]
  - Interfaces: [saving.md, cli.md, estimators.md, labels.md, plots.md, migration.md]
  - Reference: [api.md, limits.md, benchmarks.md, architecture.md, internals.md]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            docstring_section_style: list
            heading_level: 3
            merge_init_into_class: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
