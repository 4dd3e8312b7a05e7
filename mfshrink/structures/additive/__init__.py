"""Models with several penalties: factors, curves, surfaces and blocks of columns."""
