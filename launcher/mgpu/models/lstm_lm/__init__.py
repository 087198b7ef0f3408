"""A word-level language model of stacked LSTMs."""
