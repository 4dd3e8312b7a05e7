"""The few ways in which every model is solved and its criterion is evaluated."""
