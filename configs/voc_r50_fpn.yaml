# detectron2's recipe for Pascal VOC: 18,000 steps of 16 images, scored at 11 recall points.
defaults:
  - coco_r50_fpn_1x
input: {short_sides: [480, 512, 544, 576, 608, 640, 672, 704, 736, 768, 800]}
train:
  max_steps: 18000
  # The rate drops at 12,000 and 16,000 steps, the same fractions as for COCO.
  schedule: {warmup_steps: 100}
eval: {protocol: voc07}
