"""One exception for each of the library's status codes. A failed call has changed nothing."""


class Error(RuntimeError):
    """The base of latentkv's exceptions."""


class InvalidArgumentError(Error, ValueError):
    """An argument is wrong. The message names it, its value and what was expected."""


class UnsupportedError(Error, NotImplementedError):
    """The arguments are valid, but ask for something that is not implemented."""


class OutOfMemoryError(Error, MemoryError):
    """Memory or a cache's pages ran out."""


class NotFoundError(Error, FileNotFoundError):
    """A file, or a tensor of a checkpoint, does not exist."""


class FileError(Error, OSError):
    """A file exists, but cannot be read."""


class DeviceError(Error):
    """A GPU's runtime refused a call. The message quotes it."""
