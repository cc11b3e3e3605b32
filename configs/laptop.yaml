# A small model that learns a few hundred images in minutes on a CPU.
defaults:
  - model: small
  - optim: adamw
  - augment: flip
input: {short_sides: [256, 288, 320], max_side: 533}
train:
  epochs: 24
  batch_size: 2
  optim: {lr: 0.0005, lr_batch_size: 2, backbone_lr_factor: 0.3}
  schedule: {warmup_steps: 50}
