"""The presets, as YAML files."""
