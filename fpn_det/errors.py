"""The error for a mistake in the user's input."""


class UserError(Exception):
    """A mistake that the user can mend. The message names the file or key, and the cure.

    The command line prints it without a traceback and exits with status 2.
    """


def in_brief(error: BaseException) -> str:
    """A library's error, short enough to quote in a message of ours."""
    return " ".join(str(error).split())[:200] or type(error).__name__
