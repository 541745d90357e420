# The recipe of point2vec-robust: point2vec-small learns to see through what a scanner does to a shape.
task: pretrain
model:
  pretrained_ckpt_path: point2vec-small
  num_points: 512
  encoder: {patch_dropout: 0.0}
  objective: {name: restore}
  augment:
    often: 0.2
    jitter: 0.06
    crop: 0.5
    holes: 0.55
    drop: 0.8
    tilt: 38
    stretch: 2.1
    clutter: 0.6
  optimizer: {name: muon, lr: 2.0e-3, weight_decay: 0.01, warmup_epochs: 0.05}
data:
  data_dir: procedural
  global_batch_size: 16
trainer:
  max_steps: 16000
  check_val_every_n_epoch: 1000  # and at the end
  log_every_n_steps: 100
