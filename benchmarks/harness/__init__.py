"""What the benchmark scripts share, beyond the part that is installed as `bnext.benchmark`."""
