# MulT (Tsai et al. 2019), with its settings for CMU-MOSEI. The documentation of the baselines lists the deviations.
decoder: linear
model: {fusion: mult, hidden_size: 40, num_attention_heads: 8, encoder_layers: 4, dropout: 0.1, input_dropout: 0.3}
learning_rate: 0.001
per_device_train_batch_size: 16
num_train_epochs: 20
weight_decay: 0
adam_beta2: 0.999
modality_dropout: 0
