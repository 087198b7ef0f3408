# The data is a built-in synthetic sample. Set data.train to train on your own.
#
# A small Nematus that learns to put English numbers and dates into German, in under a minute.
model:
  name: nematus
  embedding_size: 48
  state_size: 64
  rnn_layer_normalisation: true
  tie_decoder_embeddings: true

data:
  maxlen: 12
  # Sorted batches this small would each hold one length, which slows learning.
  maxibatch_size: 1

train:
  batch_size: 48
  learning_rate: 0.01
  warmup_steps: 20
  schedule: cosine
  decay_steps: 280
  max_steps: 300
  validate_every: 100
  samples: 5
