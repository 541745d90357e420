# Classify your own folder, given as --data.data_dir. The architecture, patch counts, up axis and
# scale come from --model.pretrained_ckpt_path.
task: classify
model:
  encoder: {drop_path: 0.1}
  augment: {scale: [0.8, 1.2], rotate: true}
  optimizer: {lr: 1.0e-3}
data:
  drop_strays: true
  global_batch_size: 16
trainer:
  max_epochs: 50
