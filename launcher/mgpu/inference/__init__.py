"""Using a checkpoint on one device: evaluating, generating and exporting."""
