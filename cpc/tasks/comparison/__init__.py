"""Comparison of runs, and the result tables that it shares with the recipes."""
