# Overlay on segment_scenes.yaml, for a few hundred labelled points. A longer run would only learn
# them by heart.
model:
  label_smoothing: 0.1
  optimizer: {encoder_lr: 1.0e-3}  # for a pretrained encoder; null gives it the full rate
trainer:
  max_steps: 400
