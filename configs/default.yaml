# ResNet-50 FPN from ImageNet weights, for your own data on a GPU.
defaults:
  - model: resnet50
  - optim: adamw
  - augment: flip
input: {short_sides: [480, 544, 608, 672, 736, 800], max_side: 1333}
train: {epochs: 36, batch_size: 4}
