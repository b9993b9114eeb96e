"""What can be read from hidden states."""
