task: pretrain
seed_everything: 0
ckpt_path: null
save_every_minutes: 5.0
model:
  num_points: 64
  optimizer:
    lr: 0.001
    encoder_lr: null
    layer_decay: 1.0
    min_lr: 1.0e-06
    warmup_epochs: 80.0
    weight_decay: 0.05
    decay_vectors: true
  pretrained_ckpt_path: null
  compile: false
  cuda_graphs: false
  fix_estimated_stepping_batches: null
  encoder:
    name: transformer
    num_patches: 8
    patch_size: 8
    dim: 16
    radius: null
    pointnet_widths:
    - 8
    - 8
    - 16
    position_width: 8
    depth: 1
    heads: 2
    mlp_ratio: 1.0
    position_every_block: true
    dropout: 0.0
    attention_dropout: 0.05
    drop_path: 0.25
  augment:
    name: standard
    sampling: farthest
    scale:
    - 0.8
    - 1.2
    scale_last: false
    rotate: true
    shift: 0.0
  objective:
    name: point2vec
    mask:
      ratio: 0.65
      kind: random
      blocks: 2
    decoder:
      depth: 1
      cross_attention: false
    target:
      layers: null
      part: block
      layer_norm: layer
      norm: layer
      loss: smooth_l1
    teacher:
      decay_start: 0.9998
      decay_end: 0.99999
      ramp_epochs: 200.0
    masks_per_cloud: 1
    global_weight: 0.0
data:
  data_dir: generated:3
  variant: null
  global_batch_size: 8
  batch_size: null
  eval_batch_size: 32
  num_workers: null
  up_axis: null
  scale: null
  labels: null
  columns: null
  label_column: null
  val_fraction: 0.0
  skip_bad_files: false
  probes: []
trainer:
  precision: null
  sync_batchnorm: null
  use_distributed_sampler: false
  accelerator: cpu
  strategy: auto
  devices: auto
  num_nodes: 1
  logger: null
  callbacks: null
  fast_dev_run: false
  max_epochs: 2
  min_epochs: null
  max_steps: -1
  min_steps: null
  max_time: null
  limit_predict_batches: null
  overfit_batches: 0.0
  check_val_every_n_epoch: 50
  num_sanity_val_steps: 0
  log_every_n_steps: 1
  enable_checkpointing: null
  enable_progress_bar: null
  enable_model_summary: false
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: runs
  enable_autolog_hparams: true
  model_registry: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  val_check_interval: null
optimizer: null
lr_scheduler: null
