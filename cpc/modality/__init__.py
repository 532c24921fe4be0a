"""The modality contract: items, the base classes that read them, and their default settings."""
