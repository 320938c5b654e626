# DRS2S (Yang et al. 2019) on early fusion, which needs aligned steps. The sizes are those of its authors' code.
decoder: drs2s
model: {fusion: early, hidden_size: 256, decoder_layers: 2, dropout: 0.5, beam_size: 10}
learning_rate: 0.001
per_device_train_batch_size: 64
max_grad_norm: 8
weight_decay: 0
adam_beta2: 0.999
modality_dropout: 0
