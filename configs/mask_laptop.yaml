# The laptop model, with a narrow mask head.
defaults:
  - laptop
model:
  kind: mask_rcnn
  mask: {channels: 64, norm: group, class_agnostic: true}
