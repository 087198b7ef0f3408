"""What the word and character language models share."""
