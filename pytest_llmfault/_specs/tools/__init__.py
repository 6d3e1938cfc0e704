"""The `Tools` spec, with its rules and its scenarios."""
