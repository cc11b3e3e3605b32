# The paper's optimiser. It suits the classic ImageNet weights (tv_in1k).
train:
  optim: {name: sgd, lr: 0.02, lr_batch_size: 16, momentum: 0.9, weight_decay: 0.0001}
