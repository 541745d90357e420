# Teaches point2vec-airborne your own classes. Give --data.data_dir and --data.classes. For a
# few hundred labelled points, take finetune_scenes_few.yaml.
task: segment_scenes
model:
  pretrained_ckpt_path: point2vec-airborne
  augment:
    scale: [0.85, 1.15]
    rotate: true
    mirror: true
    slope: 0.1
    channel_jitter: 0.2
  optimizer: {name: muon, lr: 4.0e-4}  # a higher rate does worse on new tiles
data:
  global_batch_size: 4
  eval_batch_size: 4
trainer:
  max_steps: 2000
  check_val_every_n_epoch: 10
  log_every_n_steps: 50
