# Graph-MFN (Zadeh et al. 2018). It needs aligned steps. The paper gives no sizes or rates, so these are ours.
decoder: linear
model: {fusion: gmfn, hidden_size: 128, dropout: 0.2}
learning_rate: 0.001
weight_decay: 0
adam_beta2: 0.999
modality_dropout: 0
