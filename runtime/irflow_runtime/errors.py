"""Every refusal that irflow makes is one of these."""


class Error(Exception):
    """Base of every refusal. Its message says what is wrong and, where it can, what to do."""


class CompileError(Error):
    """The program is malformed, unsupported or too large for the target."""


class DeviceError(Error):
    """There is no such device, or it cannot do what was asked."""


class ArgumentError(Error):
    """A call's arguments do not fit the function."""


class ArtifactError(Error):
    """A saved file cannot be read or written."""


class ExecutionError(Error):
    """A check inside the program failed while it ran."""
