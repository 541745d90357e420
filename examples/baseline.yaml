# The small encoder with AdamW and a plain global term, on which docs/results.md compares objectives.
task: pretrain
model:
  num_points: 512
  encoder:
    num_patches: 32
    patch_size: 16
    pointnet_widths: [32, 64, 128]
    position_width: 64
    dim: 192
    depth: 3
    heads: 4
    mlp_ratio: 2.0
  objective:
    name: point2vec
    masks_per_cloud: 2
    global_weight: 1.0
    mask: {ratio: 0.75, kind: inverse_block}
    decoder: {depth: 1, cross_attention: true}
    target: {layer_norm: batch}
    teacher: {decay_start: 0.999, decay_end: 0.9995, ramp_epochs: null}
  augment: {scale: [0.7, 1.3]}
  optimizer: {lr: 3.0e-3}
data:
  global_batch_size: 32
trainer:
  max_steps: 8000
  check_val_every_n_epoch: 1000  # and at the end
  log_every_n_steps: 50
