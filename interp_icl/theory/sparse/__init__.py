"""What several heads do in sparse regression."""
