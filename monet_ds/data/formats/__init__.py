"""The forms in which rows are stored. Each is read as, or converted to, one row a line."""
