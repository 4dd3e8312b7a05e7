"""Smoothers and filters that serve every structure, and functions of smoothers."""
