# One emotion for each turn of MELD, prepared with `--context 3 --conversation dialogue --order turn --speaker speaker`.
extends: accurate
text_encoder: FacebookAI/roberta-large
num_train_epochs: 7
