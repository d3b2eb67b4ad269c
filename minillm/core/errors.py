"""The exceptions that minillm raises."""


class UsageError(ValueError):
    """The arguments or the input are invalid. The message gives the cause and a remedy."""


class RunError(RuntimeError):
    """A computation started with valid input and then failed."""


class NotFinite(RunError):
    """The model produced NaN or infinite logits."""

    def __init__(self, message: str = "The model's logits are not finite numbers. Use an earlier checkpoint."):
        super().__init__(message)


def require(condition: object, message: str) -> None:
    """Like `assert`, but for a user's mistakes: it raises a UsageError if the condition is false."""
    if not condition:
        raise UsageError(message)
