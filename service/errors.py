"""Errors that are the service's to explain. Bad requests are `ulpgate.RequestError`."""


class Refusal(Exception):
    """A request that the service will not take, with the HTTP status that says so."""

    def __init__(self, status: int, message: str, field: str | None = None) -> None:
        super().__init__(status, message, field)
        self.status, self.message, self.field = status, message, field

    def __str__(self) -> str:
        return self.message


class Failure(Exception):
    """Work that could not be done, through no fault of the request."""


def explain(error: BaseException) -> str:
    """Why work failed, for its report or the terminal."""
    if isinstance(error, Failure | Refusal):
        return str(error)
    return f"{type(error).__name__}: {error}".removesuffix(": ")
