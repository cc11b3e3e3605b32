# The paper's model on ResNet-34.
model:
  backbone: {name: resnet34.tv_in1k}
