# MINE from raw posts, with the features of section C of its supplement (Yang et al. 2025). It does not reproduce the
# released features: two models are stand-ins, and the authors' own scripts depart from the supplement.
encoders:
  # C.1: the CLS token of BERT's last layer.
  text: {model: google-bert/bert-base-uncased, layers: [12], pooling: cls}
  # C.2: summed over a post's images. ViT-B/16 stands in for ViT-S, which is not 768 wide as the supplement requires.
  image: {model: google/vit-base-patch16-224, layers: [12], token: cls, pooling: sum}
  # C.3: frames at 1 Hz. The image Swin-T, run on each frame, stands in for the Video Swin Transformer.
  video: {model: microsoft/swin-tiny-patch4-window7-224, token: mean, steps_per_second: 1}
  # C.4: every frame of wav2vec 2.0's last layer, at 16 kHz. The checkpoint is the one in the authors' scripts.
  audio: {model: facebook/wav2vec2-base-960h, layers: [12], steps_per_second: 50}

# The protocol of mine.yaml.
per_device_train_batch_size: 16
learning_rate: 0.0005
num_train_epochs: 100
eval_strategy: epoch
early_stopping_patience: 8
metric_for_best_model: macro_f1
decision_metric: macro_f1
# Dropping a modality can make a post's labels false (section G of the supplement).
modality_dropout: 0
