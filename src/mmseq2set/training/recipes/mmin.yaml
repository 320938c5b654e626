# MMIN (Zhao et al. 2021), with the settings of its authors' code. It drops modalities by itself.
decoder: linear
model: {fusion: mmin, hidden_size: 128, dropout: 0.5}
learning_rate: 0.0002
per_device_train_batch_size: 128
num_train_epochs: 60
weight_decay: 0
adam_beta2: 0.999
modality_dropout: 0
