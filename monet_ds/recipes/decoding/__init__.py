"""What the recipes share of `generate` and `eval --answers`."""
