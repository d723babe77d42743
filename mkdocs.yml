site_name: sooner
theme:
  name: readthedocs
  highlightjs: false
validation:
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
