# Pretrains a small model on a folder of airborne tiles, given as --data.data_dir, on 2 cores.
# Add -c indoors for rooms, and -c scenes_gpu for a larger model.
task: pretrain
model:
  num_points: 2048
  encoder:
    num_patches: 64
    patch_size: 24
    pointnet_widths: [32, 48, 96]
    position_width: 48
    dim: 96
    depth: 3
    heads: 4
    mlp_ratio: 2.0
  objective: {name: maskfeat}
  augment:
    sampling: random
    scale: [0.85, 1.15]
    rotate: true
    mirror: true
    slope: 0.1
    channel_jitter: 0.2
  optimizer: {name: muon, lr: 4.0e-3}
data:
  voxel_size: 0.5
  channels: [returns]  # intensity means something else at each site
  global_batch_size: 8
trainer:
  max_steps: 6000
  check_val_every_n_epoch: 1000  # and at the end
  log_every_n_steps: 50
