"""The smallest Django and Flask applications that run the benchmark's workflow."""
