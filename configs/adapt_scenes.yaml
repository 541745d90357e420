# Adapts point2vec-airborne to the unlabelled tiles in --data.data_dir, with an EMA teacher.
task: segment_scenes
model:
  pretrained_ckpt_path: point2vec-airborne
  adapt: {weight: 1.0}
  augment:
    scale: [0.85, 1.15]
    rotate: true
    mirror: true
    channel_drop: 0.3
  iou_weight: 0.5
  optimizer: {name: muon, lr: 1.0e-3}
data:
  global_batch_size: 4
  eval_batch_size: 4
trainer:
  max_steps: 1000
  check_val_every_n_epoch: 10
  log_every_n_steps: 50
