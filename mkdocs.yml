site_name: fpn_det
site_dir: build/site
strict: true
theme:
  name: readthedocs
  highlightjs: false  # it would be loaded from another site
  navigation_depth: 2
extra_css: [site.css]
plugins: [search]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Start:
      - index.md
      - tutorial.md
      - coming-from.md
      - results.md
      - limits.md
  - Prepare data:
      - data.md
      - check.md
      - splits.md
      - joining.md
      - labelling.md
  - Train:
      - recipes.md
      - detectors.md
      - backbones.md
      - weights.md
      - training.md
      - checkpoints.md
      - gpu.md
      - scale.md
      - python.md
  - Evaluate and deploy:
      - evaluation.md
      - report.md
      - predict.md
      - deploy.md
  - Research:
      - extending.md
      - architecture.md
      - ablations.md
      - speed.md
  - Reference:
      - commands.md
      - configuration.md
      - keys.md
      - api.md
      - formats.md
      - files.md
