"""Servers, worker processes and probes that the tests and benchmarks share."""
