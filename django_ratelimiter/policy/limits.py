"""A limit: validated options that are bound to a name and a group."""

from collections.abc import Sequence

from django_ratelimiter.core.logging import logger
from django_ratelimiter.core.types import Algorithm, CounterSpec
from django_ratelimiter.keys.templates import KeyTemplate, Placeholder
from django_ratelimiter.policy.callbacks import Callback
from django_ratelimiter.policy.options import LimitNumbers, LimitOptions

_MISSING_FIELD_SAMPLE_SIZE = 100


class Limit:
    """Also holds what each request would otherwise derive from `options`."""

    def __init__(self, options: LimitOptions, name: str, default_group: str) -> None:
        self.options = options
        self.name = name  # for logs, signals and operators
        self.group = options.group or default_group  # hashed into the names of the counters
        self.is_ip_only = isinstance(options.key, KeyTemplate) and options.key.is_ip_only
        self.may_read_body = not options.sources.isdisjoint(("", "body"))
        self.has_response_conditions = bool(options.count_if or options.reset_if)
        self.has_number_callbacks = any(isinstance(value, Callback) for value in options.numbers)
        self.missing_field_detector = MissingFieldDetector(name)
        self._specs_by_default_algorithm: dict[Algorithm, tuple[CounterSpec, ...]] = {}

    def get_specs(self, default_algorithm: Algorithm) -> tuple[CounterSpec, ...]:
        """Return the specs that depend on no callback; none if a callback chooses the rate."""
        specs = self._specs_by_default_algorithm.get(default_algorithm)
        if specs is None:
            options, specs = self.options, ()
            if not isinstance(options.rate, Callback):
                numbers = LimitNumbers(
                    *(None if isinstance(value, Callback) else value for value in options.numbers)
                )
                specs = options.build_specs(numbers, self.group, default_algorithm)
            self._specs_by_default_algorithm[default_algorithm] = specs
        return specs

    def with_ordinal(self, ordinal: int) -> Limit:
        """Return this limit for the view at `ordinal`, among views that have the same name."""
        return self if ordinal == 1 else Limit(self.options, self.name, f"{self.group} @{ordinal}")


class MissingFieldDetector:
    """Detects a key field that no request has, such as "username" in a form that sends "login"."""

    def __init__(self, limit_name: str) -> None:
        self._limit_name, self._request_count = limit_name, 0
        self._always_missing: set[Placeholder] | None = None
        self.is_sampling = True

    def record_values(self, placeholders: Sequence[Placeholder], values: Sequence[str]) -> bool:
        """Sample one request. Log and return True if it completes the evidence of such a field."""
        missing = {
            placeholder
            for placeholder, value in zip(placeholders, values, strict=True)
            if not value and placeholder.source not in ("user", "auth")
        }
        if self._always_missing is not None:
            missing &= self._always_missing
        self._always_missing = missing
        self._request_count += 1
        self.is_sampling = bool(missing) and self._request_count < _MISSING_FIELD_SAMPLE_SIZE
        if self.is_sampling or not missing:
            return False
        logger.warning(
            "The limit %r counts by IP address, as none of its first %d requests had a value for "
            "%s. Check the name of the field.",
            self._limit_name,
            _MISSING_FIELD_SAMPLE_SIZE,
            ", ".join(sorted(f"{{{placeholder.text}}}" for placeholder in missing)),
        )
        return True
