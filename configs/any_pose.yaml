# Overlay on pretrain_cpu: objects in any pose, and an encoder that no rotation changes.
# pretrain_cpu adds it by itself for --data.up_axis any, unless it starts from a pretrained model.
model:
  num_points: 1024
  layers: all
  encoder:
    name: any_pose
    num_patches: 192
    patch_dropout: 0.75
    patch_size: 48
    coarse_points: 160
    pointnet_widths: [16, 32, 64]
    position_every_block: false
  # The losses on whole clouds keep in the later layers what tells one cloud from another.
  objective:
    name: point2vec
    global_weight: 1.0
    global_temperature: 0.15
    crop: {weight: 2.0, cut: 0.6, jitter: 0.005, share: 0.6}
    mask: {ratio: 0.75, kind: inverse_block}
    decoder: {depth: 1, cross_attention: true}
    target: {part: mlp, layer_norm: batch}
  augment: {scale: [1.0, 1.0]}  # stretching would blur the curvatures that the encoder reads
data:
  up_axis: any
  global_batch_size: 32
trainer:
  max_steps: 3500
