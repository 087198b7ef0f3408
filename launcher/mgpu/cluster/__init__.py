"""Finding devices, and starting and supervising the ranks."""
