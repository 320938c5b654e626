# BRIGHTER's English texts, whose score is macro-F1.
extends: accurate
text_encoder: FacebookAI/roberta-large
decision_metric: macro_f1
num_train_epochs: 6.9  # 600 steps
