"""Checks and times one layer beside its peers, for `python -m bnext` and benchmarks/layers.py."""
