# The first stage of point2vec-base: the paper's objective on procedural shapes.
task: pretrain
model:
  num_points: 512
  encoder:
    num_patches: 64
    patch_dropout: 0.5
    patch_size: 16
    pointnet_widths: [32, 64, 128]
    position_width: 64
    dim: 192
    depth: 6
    heads: 4
    mlp_ratio: 2.0
  objective:
    name: point2vec
    mask: {ratio: 0.65, kind: random}
    decoder: {depth: 1}
    target: {part: mlp, layer_norm: instance}
    teacher: {decay_start: 0.997, decay_end: 0.9993, ramp_epochs: null}
  augment: {scale: [0.8, 1.2]}
  optimizer: {name: muon_in_encoder, lr: 2.5e-3}
data:
  data_dir: procedural
  drop_strays: true
  global_batch_size: 96
trainer:
  max_steps: 10000
  check_val_every_n_epoch: 1000  # and at the end
  log_every_n_steps: 100
