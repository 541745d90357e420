# Overlay on examples/baseline.yaml or demo: a hierarchical encoder with 64, 32 and 16 tokens.
model:
  encoder:
    name: examples.point_m2ae.PointM2ae
    num_patches: 64
    patch_size: 16
