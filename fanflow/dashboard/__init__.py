"""A web dashboard. `standalone` serves it, and `django` and `flask` mount it in an application."""
