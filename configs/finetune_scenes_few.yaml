# As finetune_scenes.yaml, for a few hundred labelled points. A faster or longer run would learn them
# by heart, and forget more than they teach.
task: segment_scenes
model:
  pretrained_ckpt_path: point2vec-airborne
  augment:
    scale: [0.85, 1.15]
    rotate: true
    mirror: true
    slope: 0.1
    channel_jitter: 0.2
  iou_weight: 0.0
  optimizer: {name: muon, lr: 3.0e-4}
data:
  global_batch_size: 4
  eval_batch_size: 4
trainer:
  max_steps: 200
  check_val_every_n_epoch: 10
  log_every_n_steps: 50
