# The most accurate model for any data: a large encoder, fine-tuned whole, with the conversation inside its input.
encoder_size: large
tuned_layers: all
estimate_time: true

# The usual protocol of fine-tuning. The rate depends on the encoder's width, and the length on the number of rows.
lr_scheduler_type: linear
warmup_steps: 0.1
weight_decay: 0.01
early_stopping_patience: 4
averaging_epochs: 0.5
model: {input_dropout: 0.1}
modality_dropout: 0.1
# Later checkpoints are overconfident before they get worse, and the calibration corrects that.
metric_for_best_model: calibrated_brier_loss
