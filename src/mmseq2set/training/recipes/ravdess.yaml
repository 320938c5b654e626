# Acted emotion from the voice and facial action units, on under a thousand clips such as RAVDESS's.
encoders:
  audio: {int8: false}
# Whisper has mixed the frames already, so a wider projection with more dropout replaces the layer on top.
model: {encoder_layers: 0, hidden_size: 192, intermediate_size: 384, dropout: 0.3, input_dropout: 0.4}
step_dropout: 0.2
per_device_train_batch_size: 32
max_steps: 600
eval_steps: 50
