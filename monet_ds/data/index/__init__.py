"""The stored index: where each row is, how long it is, and whether it can be used."""
