"""The loop IR: typed scalar and vector expressions inside structured statements."""
