"""Makes programs smaller and quicker, at the price of some accuracy."""
