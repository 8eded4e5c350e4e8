"""Reading and rewriting a block's methods, so that a batch norm runs together with what follows."""
