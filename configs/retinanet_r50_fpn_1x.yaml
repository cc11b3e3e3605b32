# RetinaNet on COCO, with the schedule of coco_r50_fpn_1x at half its learning rate.
defaults:
  - coco_r50_fpn_1x
  - model/retinanet  # not as a group, which model=resnet18 would drop
train:
  optim: {lr: 0.01}
