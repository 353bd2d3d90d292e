# The site of the docs, which `make docs` builds with Zensical from a copy of the Markdown files.
site_name: raydata
docs_dir: build/pages
site_dir: build/site
use_directory_urls: false

theme:
  font: false  # the site fetches nothing from elsewhere
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - search.highlight
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

markdown_extensions:
  - tables
  - toc:
      permalink: true
      toc_depth: 3
  - pymdownx.highlight
  - pymdownx.superfences

validation:
  invalid_links: true
  invalid_link_anchors: true

nav:
  - raydata: README.md
  - Start here: docs/start.md
  - Load your data:
      - docs/video.md
      - docs/video-inputs.md
      - docs/buckets.md
      - docs/stills.md
      - docs/sound.md
      - docs/episodes.md
      - docs/robots.md
      - docs/sequences.md
      - docs/tables.md
      - docs/graphs.md
      - docs/relations.md
      - docs/curation.md
      - docs/derived-columns.md
      - docs/mixing.md
      - docs/rare-classes.md
      - docs/extending.md
  - Train:
      - docs/loader.md
      - docs/trainers.md
      - docs/changing-data.md
      - docs/sweeps.md
      - docs/recommenders.md
      - docs/retraining.md
      - docs/clusters.md
      - docs/migrating.md
  - Predict:
      - docs/serving.md
      - docs/policies.md
      - docs/batch-inference.md
  - Reference:
      - docs/api.md
      - docs/commands.md
      - docs/options.md
      - docs/splits.md
      - docs/ids.md
      - docs/formats.md
      - docs/guarantees.md
      - docs/api-ext.md
  - The project:
      - docs/benchmarks.md
      - docs/architecture.md
      - CONTRIBUTING.md
      - CHANGELOG.md
