"""A simulated trial raises `BrokenPromise` when the system breaks one of its guarantees."""


class BrokenPromise(AssertionError):
    pass
