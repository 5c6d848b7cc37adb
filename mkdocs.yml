# `make docs` builds this into build/site. Nothing is fetched, either then or when a page is viewed.
site_name: symgraph
site_dir: build/site
strict: true
exclude_docs: /site/

# To add a page, put it in docs/ and name it here. Until it is named, it appears at the end of "Guides".
nav:
  - Start:
      - index.md
      - Install and first example: repository/README.md
      - tutorial.md
      - nan-guide.md
  - Other frameworks:
      - pytorch.md
      - jax.md
      - pymc.md
      - theano.md
  - Guides:
      - tensor.md
      - functions.md
      - scan.md
      - transformations.md
      - sparse.md
      - mixed-precision.md
      - rewrites.md
      - optimizer.md
      - audit.md
      - scopes.md
      - gpu.md
      - distributed.md
  - Internals:
      - performance.md
      - extending.md
      - compiler-walkthrough.md
      - architecture.md
  - Reference: # followed by a page for each public module
      - Overview: reference.md
      - flags.md
      - glossary.md

not_in_nav: /repository/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

hooks:
  - docs/site/reference_pages.py
  - docs/site/repository_links.py

plugins:
  - search:
      separator: '[\s\-_.,:=()\[\]"`/]+'
  - offline

extra:
  generator: false
  polyfills: [assets/iframe-worker.js] # the offline plugin would fetch a script of this name
extra_css: [assets/site.css]

theme:
  name: material
  font: false
  icon:
    logo: material/graph-outline
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight, toc.follow]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default, primary: blue grey }
    - { media: "(prefers-color-scheme: dark)", scheme: slate, primary: blue grey }

markdown_extensions:
  - attr_list
  - def_list
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }
