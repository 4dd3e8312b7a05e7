"""Every model and function, on inputs that no other benchmark uses.

Each area's `rows` yields pairs of a job's name and the call to time.
"""
