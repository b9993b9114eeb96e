"""Loading models, and what the engine needs to know about them."""
