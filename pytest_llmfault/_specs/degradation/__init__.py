"""The `Degradation` spec, with its rules and its scenarios."""
