# Acted emotion from the voice alone, on a few thousand clips such as CREMA-D's. It tunes layers 7 and 8 of Whisper.
tuned_layers: 2
num_train_epochs: 4
lr_scheduler_type: linear
eval_strategy: epoch
