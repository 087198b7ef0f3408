"""Typed settings, recipe files and overrides."""
