# LSAN (Xiao et al. 2019) on early fusion, which needs aligned steps.
decoder: lsan
model: {fusion: early, hidden_size: 300, intermediate_size: 256, input_dropout: 0.3}
learning_rate: 0.001
per_device_train_batch_size: 64
weight_decay: 0
adam_beta2: 0.999
modality_dropout: 0
