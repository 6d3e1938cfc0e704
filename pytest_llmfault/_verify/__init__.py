"""`verify`: the explorer, given specs and drawn scenarios, ending in a failure or a summary."""
