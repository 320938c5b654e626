# MISA (Hazarika et al. 2020), with its settings for CMU-MOSEI. The documentation of the baselines lists the deviations.
decoder: linear
model: {fusion: misa, hidden_size: 128, num_attention_heads: 2, intermediate_size: 2048, dropout: 0.1}
learning_rate: 0.0001
per_device_train_batch_size: 16
early_stopping_patience: 6
weight_decay: 0
adam_beta2: 0.999
modality_dropout: 0
