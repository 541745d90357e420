# The recipe of point2vec-small: the paper's objective with two losses on whole clouds.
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
    depth: 3
    heads: 4
    mlp_ratio: 2.0
  objective:
    name: point2vec
    global_weight: 1.0
    global_temperature: 0.15
    crop: {weight: 2.0}
    mask: {ratio: 0.75, kind: inverse_block}
    decoder: {depth: 1, cross_attention: true}
    target: {layer_norm: batch}
    teacher: {decay_start: 0.999, decay_end: 0.9995, ramp_epochs: null}
  augment: {scale: [0.7, 1.3], jitter: 0.03}
  optimizer: {name: muon_in_encoder, lr: 5.0e-3}
data:
  data_dir: procedural
  drop_strays: true
  global_batch_size: 32
trainer:
  max_steps: 12000
  check_val_every_n_epoch: 1000  # and at the end
  log_every_n_steps: 50
