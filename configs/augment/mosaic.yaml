# Flips, mosaics of four images, and copy-paste where there are masks. The last tenth of the run has only the flips.
train:
  augment:
    - {name: HorizontalFlip, p: 0.5}
  mix: {mosaic: 1.0, copy_paste: 0.5}
