"""A model's files, its tokenizer and adapters, and its place on the devices."""
