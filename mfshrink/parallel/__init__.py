"""Threads, and everything that imports dask."""
