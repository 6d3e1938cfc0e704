"""Plain frozen data that every other layer shares."""
