# @package train
augment:
  - {name: HorizontalFlip, p: 0.5}
