"""The errors that reach a user as one plain message."""


class NemoLiteError(Exception):
    """Bad input. The commands print the message, with no traceback."""


class Preempted(NemoLiteError):
    """A signal ended the run after a whole step."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message, signal_number)
        self.exit_status = 128 + signal_number

    def __str__(self) -> str:
        return str(self.args[0])
