"""Files of data in, rows of token ids out."""
