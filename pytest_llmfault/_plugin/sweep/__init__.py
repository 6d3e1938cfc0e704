"""The hooks of `--llmfault-sweep`."""
