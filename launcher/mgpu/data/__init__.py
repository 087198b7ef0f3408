"""Deterministic batching and text reading that all models share."""
