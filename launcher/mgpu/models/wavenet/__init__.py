"""WaveNet: dilated convolutions that predict the next audio sample."""
