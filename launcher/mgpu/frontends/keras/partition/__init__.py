"""Dividing the traced graph of a script's step among the ranks and the script's own process.

Only operations and shapes are read, never values, so the result holds for all weights and all batches.
"""
