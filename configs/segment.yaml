# Segment your own folder of text files, whose last column holds each point's part.
task: segment
model:
  encoder: {drop_path: 0.1}
  augment: {sampling: replacement, scale: [0.8, 1.25]}
  optimizer: {lr: 1.0e-3}
data:
  drop_strays: true
  label_column: -1
  global_batch_size: 16
trainer:
  max_epochs: 50
