# Trains on a file of Python's own. Set data.train to a text of yours.
model:
  name: transformer:Transformer
train:
  batch_size: 32
  learning_rate: 0.001
  max_steps: 1000
