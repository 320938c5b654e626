# MINE's protocol (Yang et al. 2025): batches of 16, up to 100 epochs, selection on macro-F1.
per_device_train_batch_size: 16
learning_rate: 0.0005
num_train_epochs: 100
eval_strategy: epoch
early_stopping_patience: 8
metric_for_best_model: macro_f1
decision_metric: macro_f1
# Dropping a modality can make a post's labels false (section G of the supplement).
modality_dropout: 0
