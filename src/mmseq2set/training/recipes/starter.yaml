# The model that ships with the package. examples/build_starter.py makes its data.
text_encoder: sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2
audio_encoder: openai/whisper-small
encoders:
  audio: {layers: [4, 6, 8]}
model: {hidden_size: 128, intermediate_size: 256, input_dropout: 0.3, transcribe: true}
# A composed row has the labels of its text and of its audio, so dropping either would make them wrong.
modality_dropout: 0
learning_rate: 0.0015
num_train_epochs: 10
eval_strategy: epoch
decision_metric: macro_f1
