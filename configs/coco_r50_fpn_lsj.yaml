# torchvision's v2 recipe for COCO: large-scale jitter and larger heads, 400 epochs from random weights.
defaults:
  - coco_r50_fpn_1x
  - model: resnet50_v2
  - augment: lsj
model:
  backbone: {pretrained: false}
# The crop is 1,024 px, and torchvision's model then resizes it like any image.
input: {short_sides: [800]}
train:
  epochs: 400
  batch_size: 64
  optim: {lr: 0.1, lr_batch_size: 64, weight_decay: 0.00004, decay_norms: true}
  # The rate drops after 352 and 384 epochs.
  schedule: {drops: [0.88, 0.96]}
