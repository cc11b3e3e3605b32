# RetinaNet on COCO, with the schedule of coco_r50_fpn_1x at half its rate.
defaults:
  - coco_r50_fpn_1x
model:
  kind: retinanet
  neck: {first_level: 3, p6: c5}
  anchors:
    sizes: [[32, 40.3, 50.8], [64, 80.6, 101.6], [128, 161.3, 203.2], [256, 322.5, 406.4], [512, 645.1, 812.7]]
train:
  optim: {lr: 0.01}
