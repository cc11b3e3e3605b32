# Cascade R-CNN on COCO, with detectron2's recipe. model.kind=mask_rcnn gives Cascade Mask R-CNN.
defaults:
  - coco_r50_fpn_1x
model:
  rpn: {train_proposals: 2000}
  roi: {cascade_ious: [0.5, 0.6, 0.7], class_agnostic: true}
  mask: {predictor_std: 0.001}
