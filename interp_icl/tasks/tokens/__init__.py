"""Tasks whose prompts are sequences of tokens, each with the exact rules that could predict them."""
