"""The plugin package that `cpc plugins new` generates."""
