# Overlay on pretrain_scenes or segment_scenes: larger crops, a larger encoder and a longer run.
# These sizes are not tuned, and have not run on a GPU.
model:
  num_points: 8192
  encoder:
    num_patches: 256
    patch_size: 32
    pointnet_widths: [64, 128, 256]
    position_width: 128
    dim: 256
    depth: 8
    heads: 8
    mlp_ratio: 4.0
    drop_path: 0.1
  optimizer: {lr: 1.5e-3}
data:
  global_batch_size: 32
  eval_batch_size: 32
trainer:
  max_steps: 30000
  check_val_every_n_epoch: 50
