# A small Mask R-CNN for instance segmentation on a CPU: the laptop model with a mask head.
defaults:
  - laptop
model:
  kind: mask_rcnn
  mask: {channels: 64, norm: group, class_agnostic: true}
