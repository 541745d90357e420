# The paper's ScanObjectNN fine-tune, on PB-T50-RS unless --data.variant says otherwise.
# Give --model.pretrained_ckpt_path, or add -c from_scratch.
task: classify
model:
  num_points: 2048
  encoder: {num_patches: 128, patch_size: 32, drop_path: 0.2}
  augment: {scale: [0.9, 1.1], rotate: true}
  optimizer: {lr: 3.0e-4, warmup_epochs: 10}
  frozen_epochs: 100
data:
  data_dir: data/ScanObjectNN
  # The benchmark's own clouds, whatever the checkpoint was trained with:
  scale: null
  drop_strays: false
  global_batch_size: 32
trainer:
  max_epochs: 150
