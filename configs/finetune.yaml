# ResNet-50 FPN from torchvision's COCO weights: the best start on a GPU.
defaults:
  - default
# The weights bring their architecture. init=torchvision:fasterrcnn_resnet50_fpn is the older, lighter model.
init: torchvision:fasterrcnn_resnet50_fpn_v2
train: {epochs: 12}
