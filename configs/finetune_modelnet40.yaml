# The paper's ModelNet40 fine-tune. Give --model.pretrained_ckpt_path, or add -c from_scratch.
task: classify
model:
  num_points: 1024
  encoder: {num_patches: 64, patch_size: 32, drop_path: 0.2}
  augment: {scale: [0.6, 1.4]}
  optimizer: {lr: 3.0e-4, warmup_epochs: 10}
  frozen_epochs: 100
data:
  data_dir: data/modelnet40_ply_hdf5_2048
  # The benchmark's own clouds, whatever the checkpoint was trained with:
  scale: null
  drop_strays: false
  global_batch_size: 32
trainer:
  max_epochs: 150
