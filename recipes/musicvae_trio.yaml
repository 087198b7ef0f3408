# The data is a built-in synthetic sample. Set data.train to train on your own.
#
# Magenta's hier-trio_16bar: 16 bars of melody, bass and drums, 123 million parameters.
model:
  name: musicvae
  z_size: 512
  enc_rnn_size: [1024]
  dec_rnn_size: [1024, 1024]
  free_bits: 256
  max_beta: 0.2

data:
  # train: midi/train
  # valid: eval.tfrecord
  max_tensors_per_notesequence: 5

train:
  batch_size: 256
  learning_rate: 0.001
  min_learning_rate: 0.00001
  schedule: exponential
  decay_rate: 0.9999
  decay_steps: 1
  clip_norm: 1
  grad_norm_clip_to_zero: 10000
  max_steps: 200000
  max_epochs: 200000
  validate_every: 1000
  checkpoint_every: 1000
