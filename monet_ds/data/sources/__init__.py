"""From the config to named lists of files."""
