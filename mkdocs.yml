site_name: fewbits
site_description: 4- and 8-bit weights and optimizers for neural networks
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
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            heading_level: 2
            members_order: alphabetical
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_toc_entry: false
            show_source: false
            filters: ["!^_"]

nav:
  - Start here: index.md
  - Guides:
      - install.md
      - published.md
      - gguf.md
      - fine-tuning.md
      - converting.md
      - serving.md
      - large.md
      - bitsandbytes.md
      - troubleshooting.md
  - Topics:
      - transformers.md
      - diffusers.md
      - optimize.md
      - pytorch.md
      - optimizers.md
      - api.md
      - arrays.md
      - jax.md
      - activations.md
      - int8.md
      - formats.md
      - trellis.md
      - performance.md
  - Hardware:
      - platforms.md
      - cpu.md
      - gpu.md
      - rocm.md
      - xpu.md
  - API reference:
      - reference/core.md
      - reference/hf.md
      - reference/torch.md
      - reference/torch.optim.md
      - reference/optim.md
      - reference/int8.md
      - reference/jax.md
      - reference/compat.md
  - Contributing:
      - architecture.md
      - wheels.md
