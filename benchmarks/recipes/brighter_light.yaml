# Fine-tuning on a few thousand short English texts, such as BRIGHTER's.
text_encoder: FacebookAI/roberta-large
# The top layers of a masked language model serve its own task, so the encoder is truncated below them.
encoders:
  text: {layers: [18]}
tuned_layers: 4
encoder_learning_rate: 0.00003
per_device_train_batch_size: 16
model: {encoder_layers: 1}
num_train_epochs: 2
decision_metric: macro_f1
