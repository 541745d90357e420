"""From configs, flags and checkpoints to typed settings, through LightningCLI. Internal."""
