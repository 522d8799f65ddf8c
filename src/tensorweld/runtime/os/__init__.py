"""What tensorweld asks of the operating system."""
