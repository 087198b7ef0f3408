# The data is a built-in synthetic sample. Set data.train to train on your own.
#
# Mozilla's DeepSpeech 0.4.1: 47 million parameters.
model:
  name: deepspeech
  n_hidden: 2048
  dropout_rate: 0.05

data:
  # train: train.csv
  # valid: dev.csv
  # alphabet_config_path: alphabet.txt
  order: shortest first

train:
  # Over all devices. The original's train_batch_size was for each GPU, so multiply it by their number.
  batch_size: 24
  learning_rate: 0.001
  clip_norm: 0
  max_epochs: 75
  validate_every: epoch
  checkpoint_minutes: 10
