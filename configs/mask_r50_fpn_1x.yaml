# Mask R-CNN on COCO, with the recipe of coco_r50_fpn_1x.
defaults:
  - coco_r50_fpn_1x
model: {kind: mask_rcnn, mask: {predictor_std: 0.001}}
