# Overlay on pretrain.yaml: the paper's pretraining on ModelNet40.
model:
  augment: {scale: [0.6, 1.4], rotate: false}
data:
  data_dir: data/modelnet40_ply_hdf5_2048
