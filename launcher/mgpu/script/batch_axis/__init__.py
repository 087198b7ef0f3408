"""Following the batch axis through a traced graph, to prove that it treats each example alone.

Only operations and shapes are read, never values, so the answer holds for all weights and all batches.
"""
