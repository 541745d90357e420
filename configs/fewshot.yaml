# The paper's fine-tune for one few-shot fold. `point2vec fewshot` runs it for each.
# Points and patches are the checkpoint's: 1,024 and 64 for the paper's model.
task: classify
model:
  encoder: {drop_path: 0.2}
  augment: {scale: [0.6, 1.4]}
  optimizer: {lr: 1.0e-3, warmup_epochs: 10}
data:
  drop_strays: false  # the folds' own clouds, whatever the checkpoint was trained with
  global_batch_size: 32
trainer:
  max_epochs: 150
  devices: 1
