# Row (b): C5 alone.
defaults:
  - paper/fpn
model:
  neck: {kind: c5}
