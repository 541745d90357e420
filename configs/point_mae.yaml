# Overlay on pretrain.yaml: Point-MAE's recipe.
model:
  encoder: {attention_dropout: 0.0, drop_path: 0.1}
  objective:
    name: point_mae
  augment: {sampling: random, scale: [0.6667, 1.5], scale_last: true, shift: 0.2, rotate: false}
  optimizer: {lr: 1.0e-3, warmup_epochs: 10, decay_vectors: false}
data:
  global_batch_size: 128
trainer:
  max_epochs: 300
