# The paper's objective on a small encoder, within 30 minutes on 2 cores, for any --data.data_dir.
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
    mask: {ratio: 0.65, kind: random}
    decoder: {depth: 1}
    # data2vec's targets for speech and images. A block's whole output mostly repeats its position.
    target: {part: mlp, layer_norm: instance}
    teacher: {decay_start: 0.997, decay_end: 0.999, ramp_epochs: null}
  augment: {scale: [0.7, 1.3]}
  optimizer: {name: muon_in_encoder, lr: 3.0e-3}
data:
  drop_strays: true
  global_batch_size: 64
trainer:
  max_steps: 8000
  check_val_every_n_epoch: 1000  # and at the end
  log_every_n_steps: 50
