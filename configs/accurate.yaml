# Cascade R-CNN on ConvNeXt-T from ImageNet-22k: the preset that aims at the best mAP on your own data.
defaults:
  - model: convnext_tiny
  - optim: muon
  - augment: mosaic
model:
  neck: {channels: 128, norm: group}
  anchors:
    sizes: [[24], [48], [96], [192], [384]]
  rpn: {box_weight: 4, train_candidates: 1000, train_proposals: 600, test_proposals: 500}
  roi:
    cascade_ious: [0.5, 0.6, 0.7]
    class_agnostic: true
    box_loss: giou
    box_weight: 12
    hidden: 256
    samples: 192
    canonical_side: 168
input: {short_sides: [416, 480, 544], max_side: 896, auto_scale: [0.5, 2]}
train:
  epochs: 36
  batch_size: 2
  schedule: {warmup_steps: 100}
