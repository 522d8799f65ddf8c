"""The tensorweld command."""
