"""The errors that users are meant to see."""


class LcmdError(ValueError):
    """Bad input or an impossible request. The message is one line that names the cause."""


class TransientError(LcmdError):
    """Nothing needs mending: the same request may well succeed later."""


class UnusableImageError(LcmdError):
    """One image that a run can skip. The message is the reason; the caller names the file."""
