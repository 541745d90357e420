# Overlay on a pretraining config: DINO on global and local crops, with KoLeo.
model:
  objective:
    name: dino
  optimizer: {name: muon_in_encoder}  # in short runs, DINO learns far less with AdamW
