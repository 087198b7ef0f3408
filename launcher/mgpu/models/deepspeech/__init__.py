"""Mozilla DeepSpeech 0.4.1: speech recognition under a CTC loss."""
