"""Measures the server, alone and beside Reverb and cpprb. See `python -m benchmarks --help`."""
