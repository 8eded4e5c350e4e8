"""Checks and times one layer beside stock, for `python -m bnext`. benchmarks/ builds on it."""
