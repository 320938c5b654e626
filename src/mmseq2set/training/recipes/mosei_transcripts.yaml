# CMU-MOSEI's transcripts, prepared with `--context 20 --conversation video_id --order start`. Its "Acc" is jaccard.
extends: accurate
text_encoder: FacebookAI/roberta-large
decision_metric: jaccard
