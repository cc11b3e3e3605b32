# Converges fastest: Muon for most hidden layers, AdamW for the rest, and a lower learning rate for the backbone.
train:
  optim: {name: muon, lr: 0.0005, lr_batch_size: 2, backbone_lr_factor: 0.35, weight_decay: 0.05}
