"""The character-level chatbot-rnn of 2017."""
