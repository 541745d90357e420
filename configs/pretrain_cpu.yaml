# A small model that is worth having within 30 minutes on 2 cores, for any --data.data_dir.
# The length is in steps, so the time hardly depends on the data set's size.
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
    crop: {weight: 2.0, tilt: 20, clutter: 0.15}
    mask: {ratio: 0.75, kind: inverse_block}
    decoder: {depth: 1, cross_attention: true}
    target: {layer_norm: batch}
    teacher: {decay_start: 0.999, decay_end: 0.9995, ramp_epochs: null}
  augment: {scale: [0.7, 1.3], jitter: 0.03}
  optimizer: {name: muon_in_encoder, lr: 5.0e-3}
data:
  drop_strays: true
  global_batch_size: 32
trainer:
  max_steps: 5000
  check_val_every_n_epoch: 1000  # and at the end
  log_every_n_steps: 50
