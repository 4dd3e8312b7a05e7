"""Recursions along a series, written once for one series or for several at a time."""
