# Overlay on pretrain.yaml: data2vec-pc, the paper's baseline.
model:
  objective:
    name: data2vec
  optimizer: {lr: 2.0e-3}
data:
  global_batch_size: 2048
