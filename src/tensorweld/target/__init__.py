"""Descriptions of the machines that code is generated for."""
