# Row (e): a pyramid without lateral connections.
defaults:
  - paper/fpn
model:
  neck: {kind: no_lateral}
