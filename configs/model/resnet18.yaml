# The paper's model on ResNet-18.
model:
  backbone: {name: resnet18.tv_in1k}
