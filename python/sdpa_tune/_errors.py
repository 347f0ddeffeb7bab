"""The exceptions, which the extension module raises too."""


class Error(RuntimeError):
    """The base of all our errors. Raised itself for a missing driver or NVRTC, or a bad file."""


class InvalidInputError(Error, ValueError):
    """The arguments contradict each other or describe no attention problem."""


class UnsupportedError(Error, NotImplementedError):
    """A valid call that sdpa-tune does not serve."""
