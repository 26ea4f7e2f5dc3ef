site_name: capsa_like
theme: readthedocs
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - pymdownx.highlight:
      use_pygments: false  # the theme highlights code itself
  - pymdownx.superfences
plugins:
  - search
  - autorefs
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            filters: ["!^_", "^__call__$"]
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
nav:
  - Getting started: index.md
  - Guides:
      - guides/pretrained.md
      - guides/classify.md
      - guides/regress.md
      - guides/tables.md
      - guides/forecast.md
      - guides/segment.md
      - guides/detect.md
      - guides/generate.md
      - guides/serve.md
      - guides/label.md
      - guides/research.md
  - Reference:
      - reference/results.md
      - reference/models-and-data.md
      - reference/losses.md
      - reference/wrap.md
      - reference/rules.md
      - reference/evaluation.md
      - reference/text.md
      - reference/detection.md
      - reference/deployment.md
      - reference/devices.md
      - reference/methods.md
      - reference/laplace.md
      - reference/bootstrap.md
      - reference/training.md
      - reference/extending.md
  - API:
      - api/index.md
      - api/wrappers.md
      - api/results.md
      - api/rules.md
      - api/evaluation.md
      - api/labelling.md
      - api/text.md
      - api/serving.md
      - api/extending.md
      - api/errors.md
  - Benchmarks:
      - benchmarks/index.md
      - benchmarks/held-out.md
      - benchmarks/classifiers.md
      - benchmarks/ood.md
      - benchmarks/rules.md
      - benchmarks/regression.md
      - benchmarks/detection.md
      - benchmarks/text.md
      - benchmarks/methods.md
      - benchmarks/speed.md
      - benchmarks/compatibility.md
      - reproductions.md
  - alternatives.md
  - Contributing: [architecture.md, development.md]
