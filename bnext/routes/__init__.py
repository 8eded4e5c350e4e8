"""The ways to compute a call. `dispatch.py` chooses among them."""
