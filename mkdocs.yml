site_name: cpc
strict: true
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false
exclude_docs: |
  __pycache__/
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_signature_annotations: true
            separate_signature: true
            merge_init_into_class: true
            filters: ["!^_"]
nav:
  - index.md
  - Guides: [guide-speech.md, guide-classifier.md, tutorial.md]
  - Modalities: [speech.md, sound.md, fieldwork.md, timeseries.md, images.md, backbones.md, text.md, tokens.md, pairs.md]
  - Training: [data.md, training.md, distillation.md, experiments.md, recipes.md, views.md, scaling.md]
  - Using a model:
      [pretrained.md, features.md, external.md, probing.md, search.md, finetuning.md, anomalies.md, zerospeech.md, deploying.md, cpc-audio.md]
  - Reference:
      [troubleshooting.md, api.md, plugins.md, method.md, papers.md, architecture.md, formats.md, benchmarks.md]
