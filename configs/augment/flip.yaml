# Mirror half of the images, as the published recipes do.
train:
  augment:
    - {name: HorizontalFlip, p: 0.5}
