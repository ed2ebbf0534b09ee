site_name: hfvision
site_dir: build/site
strict: true
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_", "!^(about|as_boxes|backward|between|details|forward|object_fields|source_window)$"]
            inherited_members: true
            merge_init_into_class: true
            show_root_full_path: false
            show_source: false
nav:
  - index.md
  - tutorial.md
  - concepts.md
  - Guides:
      - guides/own-data.md
      - guides/check.md
      - guides/build.md
      - guides/write.md
      - guides/remote-storage.md
      - guides/sampling.md
      - guides/augment.md
      - guides/tiles.md
      - guides/bands.md
      - guides/slides.md
      - guides/maps.md
      - guides/video.md
      - guides/bags.md
      - guides/training.md
      - guides/distributed.md
      - guides/slow-loader.md
      - guides/datasets-and-webdataset.md
      - guides/scores.md
      - guides/export.md
      - guides/from-ultralytics.md
      - guides/from-torchvision.md
      - guides/from-webdataset.md
      - guides/add-a-transform.md
      - guides/add-a-format.md
  - Reference:
      - reference/datasets.md
      - reference/formats.md
      - reference/commands.md
      - reference/items.md
      - reference/transform-rules.md
      - reference/loader.md
      - reference/shard-format.md
      - reference/storage.md
      - reference/other-libraries.md
      - reference/limits.md
      - reference/performance.md
      - reference/architecture.md
  - API:
      - reference/api/hfvision.md
      - reference/api/transforms.md
      - reference/api/functional.md
      - reference/api/recipes.md
      - reference/api/ops.md
