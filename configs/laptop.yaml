# A small model that trains on a few hundred images in minutes on a CPU.
defaults:
  - model: small
  - optim: muon
  - augment: flip
model:
  neck: {norm: group}
  rpn: {box_weight: 4}
  roi: {class_agnostic: true, box_loss: giou, box_weight: 12}
input: {short_sides: [256, 288, 320], max_side: 533}
train:
  epochs: 24
  batch_size: 2
  schedule: {warmup_steps: 50}
