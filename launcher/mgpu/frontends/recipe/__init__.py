"""Training a recipe's task: its trainer, its loop, and when it validates and ends."""
