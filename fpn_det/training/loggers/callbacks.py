"""The logger that calls the functions given as `train(callbacks=...)`."""

from fpn_det.errors import UserError, in_brief
from fpn_det.training.loggers.logger import Callback, Logger, MetricsRow


class CallbackError(UserError):
    """Carries a callback's exception to the loop, in every process, so that the run is saved before it stops."""


class CallbackLogger(Logger):
    def __init__(self, callback: Callback) -> None:
        self.callback = callback

    def log(self, row: MetricsRow) -> None:
        try:
            self.callback(dict(row))  # a copy, since the run keeps the row
        except Exception as error:
            raise CallbackError(f"A callback stopped the run: {in_brief(error)}") from error
