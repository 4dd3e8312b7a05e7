"""The distribution of the model size N. `measure` chooses among the routes."""
