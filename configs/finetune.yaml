# ResNet-50 FPN from torchvision's COCO weights: the best start on a GPU.
defaults:
  - model: resnet50
  - optim: adamw
  - augment: flip
# The weights bring their architecture. init=torchvision:fasterrcnn_resnet50_fpn is the older, lighter model.
init: torchvision:fasterrcnn_resnet50_fpn_v2
input: {short_sides: [480, 544, 608, 672, 736, 800], max_side: 1333}
train: {epochs: 12, batch_size: 4}
