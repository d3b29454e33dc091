"""Reading runs. Nothing here takes a lock."""
