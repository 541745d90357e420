# Overlay on a pretraining config: the task of own_task.py, on the data of own_data.py.
model:
  class_path: examples.own_task.WithProportions
  init_args:
    proportions_weight: 0.5
data:
  class_path: examples.own_data.BoxData
  init_args:
    batch_size: 8
