"""The errors that Stepwell raises on purpose."""


class Error(Exception):
    """The base of every Stepwell error."""


class CompileError(Error):
    """The model, or an option, cannot be compiled."""


class InputError(Error, ValueError):
    """The arguments of a call do not fit the compiled function. The function stays usable."""


class ArtifactError(Error):
    """Compiled code cannot be saved, or cannot be loaded on this machine."""
