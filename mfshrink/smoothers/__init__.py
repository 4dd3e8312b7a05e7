"""Smoothers as LinearOperators, their filters and combinators."""
