"""Steps, workflows and the plans built from them. Nothing here does I/O."""
