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


class Diverged(NemoLiteError):
    """An update has ruined the model, which is therefore not exported."""

    def __init__(self, step: int, evidence: str | None) -> None:
        super().__init__(step, evidence)

    def __str__(self) -> str:
        step, evidence = self.args
        return (
            f"The model of step {step} has diverged: {evidence}. So it is not exported. "
            "Export an earlier checkpoint, or train again with a lower optim.lr."
        )
