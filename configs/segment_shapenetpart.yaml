# The paper's part segmentation. Give --model.pretrained_ckpt_path.
task: segment
model:
  num_points: 2048
  encoder: {num_patches: 128, patch_size: 32, drop_path: 0.1}
  augment: {sampling: replacement, scale: [0.8, 1.25]}
  optimizer: {lr: 2.0e-4, warmup_epochs: 10}
data:
  data_dir: data/shapenetcore_partanno_segmentation_benchmark_v0_normal
  # The benchmark's own clouds, whatever the checkpoint was trained with:
  scale: null
  drop_strays: false
  global_batch_size: 16
trainer:
  max_epochs: 300
