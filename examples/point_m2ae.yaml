# Overlay on examples/baseline.yaml or demo: a hierarchical encoder with 64, 32 and 16 tokens.
model:
  encoder:
    name: examples.point_m2ae.PointM2ae
    num_patches: 64
    patch_size: 16
  # Merged features vary little within a cloud, so the targets are normalised over its patches.
  # With the baseline's own objective and optimizer, the probe ended below an untrained encoder's.
  objective:
    name: point2vec
    global_weight: 1.0
    global_temperature: 0.15
    mask: {ratio: 0.6, kind: random}
    target: {layer_norm: instance}
  optimizer: {name: muon_in_encoder}
