"""What the Whittaker, spline and P-spline models share."""
