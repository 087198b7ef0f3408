"""The front end for a user's Keras script: it captures the script's steps, and directs the ranks."""
