"""The engine: one run, with its settings, calls and tools, and where its events go."""
