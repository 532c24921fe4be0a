"""The configuration of a model and of its training: schema, presets and overrides."""
