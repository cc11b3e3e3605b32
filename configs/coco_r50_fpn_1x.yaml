# detectron2's 1x recipe for COCO: 90,000 steps of 16 images.
defaults:
  - model: resnet50
  - optim: sgd
  - augment: flip
input: {short_sides: [640, 672, 704, 736, 768, 800], max_side: 1333}
train:
  max_steps: 90000
  batch_size: 16
  size_per_image: true
  skip_empty_images: true
  ema_decay: 0
  # The rate drops at 60,000 and 80,000 steps.
  schedule: {decay: step, drops: [0.6666666666666666, 0.8888888888888888], warmup_steps: 1000}
