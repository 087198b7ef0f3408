"""Memory-lean Keras layers that all models share."""
