"""Discovery of a corpus: its items, their splits and their labels."""
