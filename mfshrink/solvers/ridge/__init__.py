"""Ridge on a large design: its pencils, preconditioners and paths."""
