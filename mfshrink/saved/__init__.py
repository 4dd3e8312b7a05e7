"""Fits without their data, and the file that holds one."""
