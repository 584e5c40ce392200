"""Runs jobs through the real core on a virtual clock, to say what it would rent and at what cost."""
