"""A multi-GPU and model-parallel training launcher for TensorFlow."""
