# Row (f): the pyramid's finest level alone.
defaults:
  - paper/fpn
model:
  neck: {kind: finest}
