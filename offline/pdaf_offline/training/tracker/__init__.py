"""Network, episodes and trainer of the tracking LSTM."""
