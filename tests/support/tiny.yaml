# Overlay that shrinks any config to seconds.
model:
  num_points: 64
  encoder:
    num_patches: 8
    patch_size: 8
    pointnet_widths: [8, 8, 16]
    position_width: 8
    dim: 16
    depth: 3
    heads: 2
data:
  data_dir: generated:3
  global_batch_size: 8
  probes: []
trainer:
  accelerator: cpu
  max_epochs: 2
  max_steps: -1
  log_every_n_steps: 1
