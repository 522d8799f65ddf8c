"""tensorweld compiles tensor programs to machine code."""
