# The data is a built-in synthetic sample. Set data.train to train on your own.
#
# Edinburgh's WMT17 deep-transition translation model: 148 million parameters.
model:
  name: nematus
  # Exact table sizes. Set both to null to take them from your dictionaries.
  source_vocab_size: 74313
  target_vocab_size: 74313
  embedding_size: 512
  state_size: 1024
  rnn_enc_transition_depth: 4
  rnn_dec_base_transition_depth: 8
  rnn_layer_normalisation: true
  tie_decoder_embeddings: true

data:
  # train: [corpus.bpe.en, corpus.bpe.de]
  # valid: [dev.bpe.en, dev.bpe.de]
  # dictionaries: [corpus.bpe.en.json, corpus.bpe.de.json]
  maxlen: 50

train:
  batch_size: 80
  optimizer: adam
  learning_rate: 0.0001
  clip_norm: 1.0
  validate_every: 10000
  patience: 10
  checkpoint_every: 30000
