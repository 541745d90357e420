# Overlay on a pretraining config: objects in any pose, and an encoder that no rotation changes.
# pretrain_cpu adds it by itself for --data.up_axis any, unless it starts from a pretrained model.
model:
  encoder:
    name: any_pose
    num_patches: 64
    patch_dropout: 0.5
    patch_size: 48
    pointnet_widths: [16, 32, 64]
    dim: 96
    depth: 3
    position_every_block: false
  augment: {scale: [1.0, 1.0]}  # stretching would blur the curvatures that the encoder reads
data:
  up_axis: any
