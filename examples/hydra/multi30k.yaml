# The Multi30k recipe, for fairseq-hydra-train. Hydra changes directory, so both paths must be absolute:
#   fairseq-hydra-train --config-dir examples/hydra --config-name multi30k \
#     common.user_dir=$PWD/selfkd_plugin task.data=$PWD/data-bin hydra.run.dir=run
common:
  user_dir: ???
task:
  _name: selfkd_translation
  data: ???
  selfkd_alpha: 1.0
model:
  _name: selfkd_transformer_tiny
  share_all_embeddings: true
  dropout: 0.2
criterion:
  _name: selfkd_cross_entropy
  label_smoothing: 0.1
dataset:
  max_tokens: 3000
optimization:
  lr: [0.003]
  max_epoch: 18
optimizer:
  _name: adam
  adam_betas: (0.9,0.98)
lr_scheduler:
  _name: inverse_sqrt
  warmup_updates: 500
