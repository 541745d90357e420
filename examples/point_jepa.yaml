# Overlay on examples/baseline.yaml or demo: Point-JEPA, set for a run of minutes.
model:
  objective:
    name: examples.point_jepa.PointJepa
    predictor_depth: 1
    teacher: {decay_start: 0.99, decay_end: 0.999, ramp_epochs: null}
  # The student and the teacher share the patch embedding. In short runs in which it learnt at the
  # full rate, the probe ended below that of an untrained encoder.
  optimizer: {layer_decay: 0.3}
