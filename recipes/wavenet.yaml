# The data is a built-in synthetic sample. Set data.train to train on your own.
#
# basveeling's WaveNet, with the defaults of its latest version: 4 million parameters.
model:
  name: wavenet
  nb_filters: 256
  dilation_depth: 9
  nb_stacks: 1

data:
  # train: data/train
  # valid: data/test
  desired_sample_rate: 4410
  fragment_stride: 128

train:
  batch_size: 16
  optimizer: nesterov
  learning_rate: 0.001
  schedule: plateau
  decay_rate: 0.1
  decay_patience: 10
  clip_norm: 0
  max_epochs: 1000
  validate_every: epoch
  patience: 19
