# Generated shapes and a tiny model from random weights: nothing is downloaded.
defaults:
  - model: small
  - optim: adamw
  - augment: flip
data: {generated: true}
model:
  backbone: {name: resnet10t, pretrained: false}
  neck: {channels: 64}
input: {short_sides: [192], max_side: 320}
train:
  max_minutes: 2
  batch_size: 4
  optim: {lr: 0.001, lr_batch_size: 4}
  schedule: {warmup_steps: 50}
