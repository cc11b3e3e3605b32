# ResNet-18 with a narrow pyramid and few RoIs, for inputs of about 320 px.
model:
  backbone: {name: resnet18.tv_in1k}
  neck: {channels: 128}
  anchors:
    sizes: [[16], [32], [64], [128], [256]]
  rpn: {train_candidates: 600, train_proposals: 500, test_candidates: 600, test_proposals: 300}
  roi: {hidden: 256, samples: 128, canonical_side: 112}
