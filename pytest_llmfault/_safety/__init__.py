"""What keeps our output harmless: no key, no control character and no half-written file."""
