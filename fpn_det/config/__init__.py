"""Turn presets, YAML files and overrides into validated settings. Nothing here imports torch, so it is quick."""
