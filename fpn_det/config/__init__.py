"""Presets, YAML files and overrides become checked settings. Nothing here imports torch, so mistakes show at once."""
