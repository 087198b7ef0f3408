"""MusicVAE's hierarchical autoencoder for 16-bar trios."""
