"""The code that knows the hardware."""
