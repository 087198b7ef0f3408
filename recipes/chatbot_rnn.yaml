# The data is a built-in sample, Python's own help pages. Set data.train to train on your own.
#
# The character-level chatbot-rnn of 2017: four GRUs of 1500, 54 million parameters.
model:
  name: chatbot_rnn
  model: gru
  rnn_size: 1500
  num_layers: 4

data:
  # train: data/scotus
  seq_length: 50

train:
  batch_size: 40
  learning_rate: 0.00006
  schedule: staircase
  decay_rate: 0.95
  decay_steps: 100000
  clip_norm: 5
  max_epochs: 50
  validate_every: 1000
  checkpoint_every: 1000
