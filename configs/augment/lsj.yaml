# Large-scale jitter: 0.1 to 2 times the size that fits a square of 1,024 px, cropped or padded to that square.
train:
  augment:
    - {name: LongestMaxSize, max_size: 1024}
    - {name: RandomScale, scale_limit: [-0.9, 1.0], p: 1}
    - {name: RandomCrop, height: 1024, width: 1024, pad_if_needed: true, pad_position: top_left, fill: [124, 116, 104]}
    - {name: HorizontalFlip, p: 0.5}
