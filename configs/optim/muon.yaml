# Learns soonest: Muon for most hidden layers, AdamW for the rest, and a lower rate on the backbone.
train:
  optim: {name: muon, lr: 0.0005, lr_batch_size: 2, backbone_lr_factor: 0.35, weight_decay: 0.05}
