"""Arrays of PyTorch, CuPy and other libraries that follow the array API standard."""
