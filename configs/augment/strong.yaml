# Flips, zoom, shifts and colour: for long runs on few images.
train:
  augment:
    - {name: HorizontalFlip, p: 0.5}
    - name: Affine
      scale: [0.6, 1.5]
      balanced_scale: true
      keep_ratio: true
      translate_percent: [-0.15, 0.15]
      fill: [124, 116, 104]  # ImageNet's mean colour
      p: 0.8
    - {name: RandomBrightnessContrast, brightness_limit: 0.2, contrast_limit: 0.2, p: 0.8}
    - {name: HueSaturationValue, hue_shift_limit: 5, sat_shift_limit: 25, val_shift_limit: 0, p: 0.5}
