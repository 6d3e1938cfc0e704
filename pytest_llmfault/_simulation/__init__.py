"""The engine: one run, with its settings, forks, calls and tools, and where its events go."""
