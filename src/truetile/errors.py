"""The errors that truetile raises on purpose. A message is one line that names the cause and the fix."""


class TruetileError(Exception):
    """The base of every deliberate error. The command line prints these without a traceback."""


class InputError(TruetileError, ValueError):
    """An argument is wrong."""


class UnsupportedError(TruetileError, NotImplementedError):
    """A request is well formed, and truetile cannot honour it."""


class CheckpointError(TruetileError):
    """A model cannot be found or read."""


class DeviceError(TruetileError):
    """The machine lacks something: a GPU, memory, Triton or a C compiler."""
