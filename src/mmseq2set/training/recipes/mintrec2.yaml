# One intention for each turn of MIntRec2.0, prepared with `--context 3` and its dialogues and speakers.
extends: accurate
text_encoder: FacebookAI/roberta-large
num_train_epochs: 10
