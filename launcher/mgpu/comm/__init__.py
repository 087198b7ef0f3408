"""Moving tensors and control messages between ranks."""
