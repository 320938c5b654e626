# MMS2S as in section 5.1 of Zhang et al. (2020): Adam, 50 epochs, the best validation F1, the most probable set.
preset: paper
learning_rate: 0.001
adam_beta1: 0.9
adam_beta2: 0.999
weight_decay: 0
max_grad_norm: 0
num_train_epochs: 50
eval_strategy: epoch
early_stopping_patience: 0
metric_for_best_model: micro_f1
decision_metric: exact_match
calibrate: false
averaging_epochs: 0
modality_dropout: 0
# The paper gives no batch size or schedule. This is the Transformer's schedule, with the paper's rate as its peak.
per_device_train_batch_size: 64
lr_scheduler_type: inverse_sqrt
warmup_steps: 4000
