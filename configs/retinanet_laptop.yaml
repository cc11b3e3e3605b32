# A small RetinaNet that trains on a few hundred images in minutes on a CPU.
defaults:
  - laptop
model:
  kind: retinanet
  neck: {first_level: 3, p6: conv}
  anchors:
    sizes: [[16, 20, 25], [32, 40, 51], [64, 81, 102], [128, 161, 203], [256, 323, 406]]
  retina: {convs: 2, norm: group, box_loss: giou, box_weight: 2}
