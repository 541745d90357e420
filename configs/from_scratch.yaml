# Overlay on a classification config: the paper's recipe without pretraining.
model:
  pretrained_ckpt_path: null
  optimizer: {lr: 1.0e-3}
  frozen_epochs: 0
