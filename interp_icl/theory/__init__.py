"""The accounts of in-context learning, each in a folder with all that only it needs."""
