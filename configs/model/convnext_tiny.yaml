# The paper's model on ConvNeXt-T from ImageNet-22k: much more accurate on small data sets than a ResNet.
model:
  backbone: {name: convnext_tiny.fb_in22k_ft_in1k}
