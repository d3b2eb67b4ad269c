"""Faster implementations of the core's operations, for particular hardware."""
