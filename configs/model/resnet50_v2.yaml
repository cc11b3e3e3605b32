# ResNet-50 with the larger heads of later recipes, and BatchNorm in them: for large batches.
model:
  backbone: {name: resnet50.tv_in1k}
  neck: {norm: batch}
  rpn: {convs: 2}
  roi: {convs: 4, norm: batch, fcs: 1}
