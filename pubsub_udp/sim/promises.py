"""How a simulated trial fails."""


class BrokenPromise(AssertionError):
    pass
