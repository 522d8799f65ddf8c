"""What each op means, in plain NumPy: the oracle for tests and the constant folder."""
