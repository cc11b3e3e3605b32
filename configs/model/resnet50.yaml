# The paper's model on ResNet-50.
model:
  backbone: {name: resnet50.tv_in1k}
