# Row (d): a pyramid without the top-down path.
defaults:
  - paper/fpn
model:
  neck: {kind: no_top_down}
