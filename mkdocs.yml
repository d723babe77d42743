site_name: sooner
theme:
  name: readthedocs
  highlightjs: false
nav:
  - index.md
  - Using it:
      - run.md
      - guide.md
      - report.md
      - history.md
      - compare.md
      - fine-tuning.md
      - trainers.md
      - configuration.md
  - Devices and workers:
      - gpu.md
      - scaling.md
      - fault-tolerance.md
  - Level "safe":
      - autotuning.md
      - methods/precision.md
      - methods/kernels.md
      - methods/dead-rows.md
      - methods/fine-tuning.md
      - methods/cpu.md
      - methods/loader.md
      - methods/compile.md
  - Level "fast":
      - fast.md
      - methods/muon.md
      - methods/small-methods.md
      - candidates.md
  - MindSpore's methods:
      - mindspore.md
      - methods/mindspore.md
  - Measurements:
      - benchmarks.md
      - convergence.md
  - Reference:
      - api.md
      - architecture.md
validation:
  nav:
    omitted_files: warn
  links:
    # Some lead to examples and results outside docs/. The tests check every link.
    not_found: ignore
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: public
            merge_init_into_class: true
            show_root_heading: true
            show_source: false
