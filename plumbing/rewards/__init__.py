"""Users' reward functions, and the completions that they score."""
