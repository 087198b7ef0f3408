# The data is a built-in sample, Python's own help pages. Set data.train to train on your own.
#
# A word-level language model: two LSTMs of 1024 under a 32,000-word softmax.
model:
  name: lstm_lm
  vocab_size: 32000
  embedding_size: 512
  state_size: 1024
  num_layers: 2

data:
  # train: train.txt
  # valid: valid.txt
  seq_length: 32

train:
  batch_size: 64
  learning_rate: 0.001
  validate_every: 200
  patience: 3
  checkpoint_every: 1000
