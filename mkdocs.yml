site_name: capsa_like
theme: readthedocs
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Getting started: index.md
  - wrap.md
  - choosing.md
  - models-and-data.md
  - losses.md
  - text.md
  - rules.md
  - drift.md
  - decisions.md
  - deployment.md
  - devices.md
  - extending.md
  - The maths and its limits: [methods.md, laplace.md, bootstrap.md, training.md, composition.md]
  - API reference: reference.md
  - Evidence: [benchmarks.md, reproductions.md]
  - Contributing: [architecture.md, development.md]
