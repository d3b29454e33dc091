"""Running steps: lanes, leases, chords and the sweep. It knows no SQL."""
