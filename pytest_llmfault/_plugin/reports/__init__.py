"""The hooks of `--llmfault-report`, and of the flags that write that report to a file."""
