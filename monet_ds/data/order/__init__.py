"""Which rows make each step. It follows from the seed and the data, never from a rank or a thread."""
