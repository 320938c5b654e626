# AttnConvnet (Kim et al. 2018) on early fusion, which needs aligned steps. The sizes are those of its authors' code.
decoder: ac
model: {fusion: early, hidden_size: 30, num_attention_heads: 2, intermediate_size: 64, encoder_layers: 3, dropout: 0.1}
learning_rate: 0.001
weight_decay: 0
adam_beta2: 0.999
modality_dropout: 0
