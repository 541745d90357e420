# The recipe of point2vec-airborne: a model of scenes with a far view, from simulated scans alone.
task: segment_scenes
model:
  num_points: 4096
  encoder:
    num_patches: 48
    patch_size: 24
    pointnet_widths: [16, 32, 48]
    position_width: 32
    dim: 48
    depth: 1
    heads: 2
    mlp_ratio: 2.0
  head:
    width: 48
    neighbours: 12
    depth: 2
    wide_view: 24
    far_view: true
    vegetation_heights: [0.5, 1.5]
    bump_height: 0.5
  augment:
    scale: [0.9, 1.1]
    rotate: true
    mirror: true
    channel_drop: 0.3
  iou_weight: 0.5
  # The U-Net has no norm, so only the decay keeps its gain near 1. With less, a long run kills it.
  optimizer: {name: muon, lr: 2.5e-3, weight_decay: 0.2, decay_vectors: false, warmup_epochs: 0.5}
data:
  data_dir: simulated
  voxel_size: 1.0
  channels: [returns]
  classes:
    other: [1]
    ground: [2]
    vegetation: [5, 3, 4]
    building: [6]
    water: [9]
    wire: [14, 13]
    tower: [15]
    bridge: [17]
    noise: [7]
    high noise: [18]
  global_batch_size: 4
  eval_batch_size: 4
trainer:
  max_steps: 32000
  gradient_clip_val: 1.0
  check_val_every_n_epoch: 1000  # and at the end
  log_every_n_steps: 50
