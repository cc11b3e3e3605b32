# Table 1: the RPN alone. `model.neck.kind=` chooses the row.
defaults:
  - paper/fpn
data: {one_class: true}
model: {kind: rpn}
train: {max_steps: 40000}
