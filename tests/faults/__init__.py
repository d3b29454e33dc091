"""Real workers and private servers, broken mid-run. `python -m tests.faults` is the long form."""
