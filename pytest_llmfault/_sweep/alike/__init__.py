"""Tells when a faulted run of one test shows what the same fault would do in another.

Two tests may run the same lines while all is well, and differ in a value that matters only after a
fault. So a `Footprint` records the lines that ran after the fault, `statements` finds the names
that those lines read, and a `Situation` holds what each name stood for when the request was sent.
`Precedents` puts the three together, and a `Skipper` asks it about each run of one test.
"""
