site_name: jax_uccl_ep
site_description: Expert-parallel dispatch and combine for mixture-of-experts models in JAX
site_dir: build/site
use_directory_urls: false  # So that the built pages open from the disk too.

nav:
  - Overview: index.md
  - Tutorial: tutorial.md
  - Guides:
      - guides/frameworks.md
      - guides/levanter.md
      - guides/models.md
      - guides/checkpoints.md
      - guides/migration.md
      - guides/running.md
      - guides/gpus.md
      - guides/cluster.md
      - guides/troubleshooting.md
      - guides/tuning.md
  - Reference:
      - reference/api.md
      - reference/group.md
      - reference/operations.md
      - reference/errors.md
      - reference/settings.md
      - reference/formats.md
      - reference/benchmarks.md
      - reference/reliability.md
  - Internals:
      - internals/architecture.md
      - internals/token.md
      - internals/protocol.md
      - internals/gpu_model.md
      - internals/tuner.md
      - internals/testing.md
  - glossary.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # The theme would otherwise load its fonts from Google.
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: {icon: material/weather-night, name: Switch to dark mode}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: {icon: material/weather-sunny, name: Switch to light mode}
extra_css: [style.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # It reads the source, so the extension need not be built.
            docstring_section_style: list
            filters: ["!^_"]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
