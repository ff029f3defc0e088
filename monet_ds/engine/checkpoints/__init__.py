"""Checkpoints: their format, and saving, finding and restoring them. docs/checkpoints.md is the manual."""
