# The data is a built-in synthetic sample. Set data.train to train on your own.
#
# A small Nematus for the 29,000 image captions of Multi30k, which trains on a laptop.
model:
  name: nematus
  embedding_size: 256
  state_size: 256
  rnn_layer_normalisation: true
  tie_decoder_embeddings: true
  rnn_use_dropout: true
  rnn_dropout_embedding: 0.3
  rnn_dropout_hidden: 0.3
  label_smoothing: 0.1

data:
  # train: [train.tok.en, train.tok.de]
  # valid: [val.tok.en, val.tok.de]
  subwords: 8000
  maxlen: 60

train:
  batch_size: 96
  learning_rate: 0.003
  warmup_steps: 200
  schedule: cosine
  decay_steps: 4300
  max_steps: 4500
  validate_every: 500
