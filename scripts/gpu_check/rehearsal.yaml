# Overlay that shrinks a config for `check_gpu.sh --cpu`.
model:
  num_points: 64
  encoder:
    num_patches: 8
    patch_size: 8
    pointnet_widths: [8, 8, 16]
    position_width: 8
    dim: 16
    depth: 2
    heads: 2
