"""The loop IR, and the code that turns a plan into it."""
