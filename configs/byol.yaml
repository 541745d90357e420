# Overlay on a pretraining config: BYOL with patch-level consistency. Either weight may be 0.
model:
  objective:
    name: byol
    global_weight: 1.0
    patch_weight: 1.0
