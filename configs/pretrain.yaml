# The paper's pretraining on ShapeNet55: 64,800 steps, on any number of devices.
task: pretrain
model:
  num_points: 1024
  encoder:
    num_patches: 64
    patch_size: 32
    attention_dropout: 0.05
    drop_path: 0.25
  objective:
    name: point2vec
    mask: {ratio: 0.65, kind: random}
    decoder: {depth: 4}
    teacher: {decay_start: 0.9998, decay_end: 0.99999, ramp_epochs: 200}
  augment: {scale: [0.8, 1.2], rotate: true}
  optimizer: {lr: 1.0e-3, warmup_epochs: 80, weight_decay: 0.05}
data:
  data_dir: data/ShapeNet55
  global_batch_size: 512
  probes: [data/modelnet40_ply_hdf5_2048, data/ScanObjectNN]
trainer:
  max_epochs: 800
  check_val_every_n_epoch: 50
