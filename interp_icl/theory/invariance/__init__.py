"""Learning that does not depend on the order of the demonstrations."""
