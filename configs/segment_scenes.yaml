# Learns a class for every point of a folder of tiles. Give --data.data_dir and --data.classes.
# The encoder, the channels and the voxel size are those of --model.pretrained_ckpt_path, or else
# those of pretrain_scenes.yaml.
task: segment_scenes
model:
  encoder: {drop_path: 0.1}
  augment:
    scale: [0.85, 1.15]
    rotate: true
    mirror: true
    slope: 0.1
    channel_jitter: 0.2
  optimizer: {name: muon, lr: 5.0e-3}
data:
  global_batch_size: 6
  eval_batch_size: 4
trainer:
  max_steps: 5200
  check_val_every_n_epoch: 10
  log_every_n_steps: 50
