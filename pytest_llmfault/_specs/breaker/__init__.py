"""The `Breaker` spec, with its rules and its scenarios."""
