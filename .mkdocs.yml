site_name: closure_probe
docs_dir: docs
site_dir: build/site
exclude_docs: __pycache__/
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - errors.md
  - reports.md
  - findings.md
  - offloading.md
  - sharing.md
  - repair.md
  - portable.md
  - entry-points.md
  - budgets.md
  - command-line.md
  - step-memory.md
  - fitting.md
  - planning.md
  - gpus.md
  - api.md
  - formats.md
  - upgrading.md
  - architecture.md
  - benchmarks.md
