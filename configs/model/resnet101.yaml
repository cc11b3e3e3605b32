# The paper's model on ResNet-101.
model:
  backbone: {name: resnet101.tv_in1k}
