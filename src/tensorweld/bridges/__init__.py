"""The machinery behind the modules for frameworks, which needs the driver."""
