"""In-context learning beside explicit gradient descent."""
