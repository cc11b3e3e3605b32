# detectron2's 3x recipe for COCO: 270,000 steps of 16 images.
defaults:
  - coco_r50_fpn_1x
train:
  max_steps: 270000
  # The rate drops at 210,000 and 250,000 steps.
  schedule: {drops: [0.7777777777777778, 0.9259259259259259]}
