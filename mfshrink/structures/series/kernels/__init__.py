"""Information filters, written once for the interpreter and for vector lanes."""
