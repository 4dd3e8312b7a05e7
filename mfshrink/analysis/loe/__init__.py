"""The level of expression. `measure` chooses among the routes."""
