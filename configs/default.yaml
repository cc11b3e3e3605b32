# ResNet-50 FPN from ImageNet weights, for your own data on a GPU.
defaults:
  - model: resnet50
  - optim: muon
  - augment: flip
model:
  rpn: {box_weight: 4}
  roi: {class_agnostic: true, box_loss: giou, box_weight: 12}
input: {short_sides: [480, 544, 608, 672, 736, 800], max_side: 1333}
train:
  epochs: 36
  batch_size: 4
  optim: {lr: 0.00025, lr_batch_size: 2}
