"""One module for each spec."""
