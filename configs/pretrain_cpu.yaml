task: pretrain
model:
  objective:
    name: point2vec
    masks_per_cloud: 3
    global_weight: 1.0
    mask: {ratio: 0.75, kind: inverse_block}
    decoder: {depth: 1, cross_attention: true}
