"""The commands and what they print. Nothing here imports TensorFlow."""
