"""The exception that rejects a request, and the default messages for clients."""

from django.utils.functional import Promise

from django_ratelimiter.core.result import Result

#: The text that a rejected client sees. None selects `DEFAULT_MESSAGE`.
type Message = str | Promise | None


def gettext_noop(text: str) -> str:
    """Mark `text` for translation at render time. Django's own function requires settings."""
    return text


DEFAULT_MESSAGE = gettext_noop("Too many requests. Please try again later.")
BLOCKED = gettext_noop("Requests from your address are not accepted.")
UNAVAILABLE = gettext_noop("The service is briefly unavailable.")


class LimitException(Exception):
    """Rejects a request. The decorator and the middleware convert it to a response.

    Args:
        message: The text that the client sees.
        status_code: The status of the response; 429 by default.
    """

    status_code = 429
    message_is_safe = True
    result: Result | None = None

    def __init__(self, message: str | Promise = DEFAULT_MESSAGE, status_code: int | None = None):
        super().__init__(message)
        if status_code is not None:
            self.status_code = status_code
