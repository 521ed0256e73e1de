site_name: bilevel-jax
site_dir: build/site
strict: true
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
not_in_nav: repository/
exclude_docs: |
  /hooks.py
  __pycache__/
hooks:
  - docs/hooks.py
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy, search.highlight]
markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            preload_modules: [envs_jax]
            show_root_heading: true
            show_source: false
            members_order: source
            docstring_section_style: list
            heading_level: 3
nav:
  - Tutorial: index.md
  - How-to:
      - Train and sweep: training.md
      - Report and log: reports.md
      - Deploy an agent: deployment.md
      - Add an environment: add-an-environment.md
      - Use a text environment: text-environments.md
      - Get thoughts from an LLM: thoughts.md
      - Use GPUs and TPUs: hardware.md
      - Optimise principles: rpo.md
      - Connect an LLM server: servers.md
  - Reference:
      - The method: method.md
      - Environments: environments.md
      - Tasks with levels: levels.md
      - Agent benchmarks: benchmarks.md
      - Models: model.md
      - The run directory: runs.md
      - Architecture: architecture.md
      - Python API: api.md
  - Results:
      - Learning: results.md
      - Speed: speed.md
