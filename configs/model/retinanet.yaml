# RetinaNet on ResNet-50: P3 to P7, with nine anchors at each position.
model:
  kind: retinanet
  backbone: {name: resnet50.tv_in1k}
  neck: {first_level: 3, p6: c5}
  anchors:
    sizes: [[32, 40.3, 50.8], [64, 80.6, 101.6], [128, 161.3, 203.2], [256, 322.5, 406.4], [512, 645.1, 812.7]]
