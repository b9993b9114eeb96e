"""The packed pass, which computes only what an edit can change, and its self-check."""
