"""A rejection, and how it travels to enclosing limits on a response or an exception."""

from dataclasses import dataclass
from typing import Final, NoReturn, Self

from django.http import HttpResponseBase

from django_ratelimiter.core.result import Result, get_rejection_code


@dataclass(slots=True)  # `Final` fields, because a frozen dataclass is three times slower to create
class Rejection:
    error: Final[Exception]
    retry_after: Final[int | None] = None  # whole seconds; None if no limit was exceeded
    code: Final[str] = ""  # for problem JSON; "" if no limit was exceeded
    #: No work was done for the request, so enclosing limits refund their permits.
    is_refundable: Final[bool] = False

    @classmethod
    def from_error(cls, error: Exception) -> Self:
        """Create the rejection for an `error` that a view or a callback raised."""
        result = get_error_result(error)
        if result is None:
            return cls(error)
        return cls(error, result.retry_after, get_rejection_code(result))

    def raise_without_refund(self) -> NoReturn:
        """Raise the error in a view that has run in part, whose permits must stay counted."""
        raise Rejection(self.error, self.retry_after, self.code).attach_to_error(self.error)

    def attach_to_error(self, error: Exception) -> Exception:
        """Mark `error` as carrying this rejection, and return it."""
        error._ratelimit_rejection = self  # type: ignore[attr-defined]
        return error

    def attach_to_response(self, response: HttpResponseBase) -> HttpResponseBase:
        """Mark `response` as carrying this rejection, set its headers, and return it."""
        response._ratelimit_rejection = self  # type: ignore[attr-defined]
        response.headers["Cache-Control"] = "no-store"
        if self.retry_after is not None:
            response.headers["Retry-After"] = str(self.retry_after)
        return response


def get_rejection(response_or_error: object) -> Rejection | None:
    return getattr(response_or_error, "_ratelimit_rejection", None)


def get_error_result(error: Exception) -> Result | None:
    result = getattr(error, "result", None)
    return result if isinstance(result, Result) else None
