"""The error for a mistake in the user's input."""


class UserError(Exception):
    """A mistake in the input that you can fix, such as a missing file or an invalid setting.

    The message names the file or key, and says how to fix it. The command line prints the message without a traceback
    and exits with status 2.
    """


def in_brief(error: BaseException) -> str:
    """A library's error, short enough to quote in a message of ours."""
    return " ".join(str(error).split())[:200] or type(error).__name__
