# Overlay on pretrain_scenes or segment_scenes, for rooms. A crop then spans about 3 m of floor.
data:
  voxel_size: 0.08
  channels: [color]
