# Overlay on segment_scenes.yaml, for a few hundred labelled points. A longer run would only learn
# them by heart.
model:
  label_smoothing: 0.1
trainer:
  max_steps: 400
