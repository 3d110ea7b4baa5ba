"""The errors that users are meant to see.

A message names Python arguments in backticks, such as `top` or `metric='cosine'`. The command
shows those as its flags (see cli/messages.py).
"""


class LcmdError(ValueError):
    """Bad input or an impossible request. The message is one line that names the cause."""


class TransientError(LcmdError):
    """A failure of the storage or the cluster. The same request may well succeed later."""


class BusyError(TransientError):
    """Another process is writing to the store. Try again when it has finished."""


class UnusableImageError(LcmdError):
    """One image that a run can skip. The message is the reason; the caller names the file."""
