task: segment_scenes
seed_everything: 0
ckpt_path: null
save_every_minutes: 5.0
model:
  num_points: 4096
  optimizer:
    name: muon
    lr: 0.0004
    encoder_lr: null
    layer_decay: 1.0
    min_lr: 1.0e-06
    warmup_epochs: null
    weight_decay: 0.05
    decay_vectors: true
  pretrained_ckpt_path: point2vec-airborne
  compile: false
  cuda_graphs: false
  frozen_epochs: 0
  lora:
    rank: 0
    alpha: null
  head:
    width: 48
    neighbours: 12
    depth: 2
    dropout: 0.0
    wide_view: 24
  adapt:
    weight: 0.0
    temperature: 0.5
    teacher:
      decay_start: 0.997
      decay_end: 0.997
      ramp_epochs: null
  iou_weight: 1.0
  label_smoothing: 0.0
  estimate_shares: null
  encoder:
    name: transformer
    num_patches: 48
    patch_size: 24
    dim: 48
    radius: null
    pointnet_widths:
    - 16
    - 32
    - 48
    position_width: 32
    depth: 1
    heads: 2
    mlp_ratio: 2.0
    position_every_block: true
    dropout: 0.0
    attention_dropout: 0.0
    drop_path: 0.0
    patch_dropout: 0.0
  augment:
    name: standard
    sampling: farthest
    scale:
    - 0.85
    - 1.15
    scale_last: false
    rotate: true
    shift: 0.0
    mirror: true
    slope: 0.1
    tumble: 0.0
    often: 0.5
    jitter: 0.0
    crop: 0.0
    holes: 0.0
    drop: 0.0
    tilt: 0.0
    stretch: 1.0
    clutter: 0.0
    channel_drop: 0.2
    channel_jitter: 0.2
data:
  data_dir: tiles
  variant: null
  global_batch_size: 2
  batch_size: null
  eval_batch_size: 4
  num_workers: null
  up_axis: null
  scale: null
  drop_strays: null
  balanced: false
  label_fraction: null
  labels: null
  target: null
  with_size: false
  columns: null
  label_column: null
  channels:
  - returns
  voxel_size: 0.6
  classes:
    ground:
    - 2
    building:
    - 6
  fully_labelled: false
  unit: null
  labels_per_class: null
  val_fraction: 0.0
  skip_bad_files: false
  probes: []
trainer:
  precision: null
  sync_batchnorm: null
  use_distributed_sampler: false
  accelerator: auto
  strategy: auto
  devices: auto
  num_nodes: 1
  logger: null
  callbacks: null
  fast_dev_run: false
  max_epochs: null
  min_epochs: null
  max_steps: 2
  min_steps: null
  max_time: null
  limit_predict_batches: null
  overfit_batches: 0.0
  check_val_every_n_epoch: 10
  num_sanity_val_steps: 0
  log_every_n_steps: 50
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
  limit_val_batches: 1
  limit_test_batches: null
  val_check_interval: null
optimizer: null
lr_scheduler: null
