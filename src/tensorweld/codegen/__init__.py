"""The loop IR, and the code for elements and math functions, which every back end shares."""
