"""Tools that work on a whole model. Their public names are exported by `bnext`."""
