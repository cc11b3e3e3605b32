# The FPN paper's model and schedule: row (c) of its tables, with both stages trained together.
defaults:
  - coco_r50_fpn_1x
input: {short_sides: [800]}
train:
  max_steps: 80000
  schedule: {drops: [0.75]}
eval: {proposals: true}
