"""One module for each outside library. None is loaded until it is imported by name."""
