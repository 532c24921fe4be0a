"""General sound, such as animal calls, machines and scenes: the preset and its components."""
