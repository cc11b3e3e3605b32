# Row (a): C4 alone, with the backbone's last stage as the box head.
defaults:
  - paper/fpn
model:
  neck: {kind: c4}
  roi: {head: conv5, pool_size: 14}
