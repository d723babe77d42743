site_name: sooner
theme:
  name: readthedocs
  highlightjs: false
nav:
  - index.md
  - Using it:
      - run.md
      - guide.md
      - summary.md
      - history.md
      - compare.md
      - fine-tuning.md
      - trainers.md
      - troubleshooting.md
      - configuration.md
  - Devices and workers:
      - gpu.md
      - scaling.md
      - fault-tolerance.md
  - Level "safe":
      - autotuning.md
      - methods/bfloat16.md
      - methods/float16.md
      - methods/channels-last.md
      - methods/dead-rows.md
      - methods/adapters.md
      - methods/embedding-tables.md
      - methods/kept-activations.md
      - methods/frozen-weights.md
      - methods/frozen-prefix.md
      - methods/attention.md
      - methods/cpu.md
      - methods/fused-optimizer.md
      - methods/loader.md
      - methods/cuda-switches.md
      - methods/cuda-graphs.md
      - methods/compile.md
  - Level "fast":
      - fast.md
      - methods/muon.md
      - methods/soap.md
      - methods/resizing.md
      - methods/solved-head.md
      - methods/polora.md
      - methods/small-methods.md
      - candidates.md
  - MindSpore's methods:
      - mindspore.md
      - methods/freezing.md
      - methods/less-bn.md
      - methods/centralization.md
      - methods/accumulation.md
      - methods/lars.md
      - methods/adasum.md
      - methods/dim-reduce.md
      - methods/loss-scale-groups.md
  - Measurements:
      - benchmarks.md
      - convergence.md
      - zoo.md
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
