"""Generating with latents, and scoring the answers."""
