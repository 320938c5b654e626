# CMU-MOSEI's transcripts, prepared with `--context 20 --conversation video_id --order start`.
text_encoder: FacebookAI/roberta-large
encoders:
  text: {layers: [18]}
# RoBERTa has mixed the tokens already, and 16,000 noisy rows overfit quickly.
model: {encoder_layers: 0, input_dropout: 0.5, marginal_head: false}
modality_dropout: 0.2
step_dropout: 0.15
eval_steps: 128
early_stopping_patience: 2
decision_metric: jaccard
