"""Every change of state. Each function here is one transaction under its run's lock."""
