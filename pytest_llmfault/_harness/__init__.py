"""`LLMFault` and the public history."""
