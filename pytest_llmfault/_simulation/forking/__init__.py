"""Runs work in forks of this process, so that whatever it changes is gone afterwards."""
