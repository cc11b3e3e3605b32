# Converges faster than SGD in short runs, and suits the newer ImageNet weights (a1_in1k, ConvNeXt).
train:
  optim: {name: adamw, lr: 0.0002, lr_batch_size: 16, weight_decay: 0.05}
