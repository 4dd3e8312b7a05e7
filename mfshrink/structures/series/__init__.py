"""Series and splines: penalties along one axis."""
