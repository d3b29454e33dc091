"""What an application holds: `Fanflow` in `flow`, and `Run` in `run`."""
