"""`llmfault audit`: what an application does under each fault, and the policy that this implies."""
