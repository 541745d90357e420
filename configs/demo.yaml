# Pretrains a very small model on generated shapes, in a few minutes on 2 cores.
task: pretrain
model:
  num_points: 256
  encoder:
    num_patches: 24
    patch_size: 16
    pointnet_widths: [16, 32, 64]
    position_width: 64
    dim: 96
    depth: 2
    heads: 4
    mlp_ratio: 2.0
  objective:
    name: point2vec
    masks_per_cloud: 2
    global_weight: 1.0
    mask: {ratio: 0.7, kind: inverse_block}
    decoder: {depth: 1, cross_attention: true}
    target: {layer_norm: batch}
    teacher: {decay_start: 0.999, decay_end: 0.999}
  augment: {scale: [0.7, 1.3]}
  optimizer: {lr: 3.0e-3}
data:
  drop_strays: true
  data_dir: generated
  global_batch_size: 32
  probes: [generated]
trainer:
  max_steps: 1500
  check_val_every_n_epoch: 10
