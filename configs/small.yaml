# Overlay on any config: the small encoder of pretrain_cpu.yaml, with half of its patches.
model:
  num_points: 512
  encoder:
    num_patches: 32
    patch_size: 16
    pointnet_widths: [32, 64, 128]
    position_width: 64
    dim: 192
    depth: 3
    heads: 4
    mlp_ratio: 2.0
