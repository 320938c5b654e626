# The setting of MINE's official baselines, for one task at a time: --dataset_config intention or emotion.
# Each label has its own sigmoid and a threshold of 0.5, so a post may get no emotion or several.
decoder: sigmoid
model:
  negative_gamma: 2
  label_groups: {}
  decision: majority
calibrate: false
# The rest is the `mine` recipe.
per_device_train_batch_size: 16
learning_rate: 0.0005
num_train_epochs: 100
eval_strategy: epoch
early_stopping_patience: 8
metric_for_best_model: macro_f1
modality_dropout: 0
