# RAVEN (Wang et al. 2019), with the settings of its authors' code. It needs aligned steps.
decoder: linear
model: {fusion: raven, hidden_size: 300, dropout: 0.2, input_dropout: 0.2}
learning_rate: 0.001
per_device_train_batch_size: 20
weight_decay: 0
adam_beta2: 0.999
modality_dropout: 0
