# Overlay: also log to Weights & Biases. WANDB_MODE=offline keeps the logs on this computer.
trainer:
  logger:
    class_path: pytorch_lightning.loggers.WandbLogger
    init_args: {project: point2vec, save_dir: null}
