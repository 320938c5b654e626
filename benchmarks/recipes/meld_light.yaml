# One emotion for each turn of MELD's dialogues, prepared with `--context 3 --conversation dialogue --order turn`.
text_encoder: FacebookAI/roberta-large
encoders:
  text: {layers: [16]}
model: {encoder_layers: 0, input_dropout: 0.4}
modality_dropout: 0.2
step_dropout: 0.1
eval_steps: 157
early_stopping_patience: 2
