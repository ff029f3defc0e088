"""The cosine distance between chosen positions of every layer and their targets."""
