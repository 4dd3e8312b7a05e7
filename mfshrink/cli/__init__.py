"""The ``mfshrink`` command."""
