site_name: ctmem
site_description: Continuous-time memory layers for JAX.

theme:
  name: material
  features: [content.code.copy, navigation.sections]

nav:
  - Start: index.md
  - Choosing a layer: choosing.md
  - Steps, masks and streams: sequences.md
  - Building models: models.md
  - Layers:
      - Spectral memory: spectral.md
      - Fractional memory: fractional.md
      - Cyclic memory: cyclic.md
      - Your own generator: generators.md
  - Forecasting:
      - In Python: forecasting.md
      - The command: command.md
  - System identification: identification.md
  - Diffrax and queries: ode.md
  - Analysis and plots: analysis.md
  - Model files: files.md
  - GPUs and several devices: devices.md
  - Accuracy and limits: accuracy.md
  - Benchmarks:
      - Speed: speed.md
      - Running the benchmarks: benchmarks.md
      - Spectral study: studies/spectral.md
      - Fractional study: studies/fractional.md
      - Cyclic study: studies/cyclic.md
      - DMDc study: studies/dmdc.md
      - Uneven steps study: studies/uneven.md
      - Long tasks: studies/targets.md
  - Project:
      - Architecture: architecture.md
      - Contributing: contributing.md
      - Changelog: changelog.md
  - API:
      - Layers: api/layers.md
      - Generators: api/generators.md
      - Penalties: api/penalties.md
      - Identification and training: api/identification.md
      - Forecasting: api/forecasting.md
      - Analysis and plots: api/analysis.md
      - Helpers: api/helpers.md

markdown_extensions:
  - admonition
  - pymdownx.arithmatex:
      generic: true
  - pymdownx.highlight
  - pymdownx.snippets:
      check_paths: true
  - pymdownx.superfences
  - toc:
      permalink: true

extra_css: [assets/wide.css]
extra_javascript:
  - https://cdnjs.cloudflare.com/ajax/libs/mathjax/3.2.2/es5/tex-mml-chtml.min.js

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: null
            filters: ["!^_", "^__init__$", "^__call__$"]
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
