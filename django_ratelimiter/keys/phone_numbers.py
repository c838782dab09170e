"""The key filters for phone numbers, which map every format of a number to one value."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from django.conf import settings

from django_ratelimiter.core.keys import normalize_text

_MAX_TEXT_LENGTH = 10_000
_MAX_NUMBER_LENGTH = 250  # `phonenumbers.parse` rejects longer input
_MIN_DIGIT_COUNT = 7  # the minimum for the part before an extension
_EXTENSION_SEPARATOR = re.compile(r"(?<=\d)\W*?(?:[^\W\d]|[#,;~*])")
_MOBILE_PREFIX_PATTERN = re.compile(r"(521|549)(\d{10})")  # Mexico and Argentina


class _ParsedPhoneNumber(NamedTuple):
    """The result of `phonenumbers`, as E.164 digits. At most one of those is not empty."""

    valid_digits: str = ""
    possible_digits: str = ""  # a valid length, in a range that the library's metadata lacks
    calling_code: str = ""
    region: str = ""


def normalize_phone_number(value: str) -> str:
    """Return `_resolve_digits(value)`, without a mobile prefix that reaches the same phone."""
    digits = _resolve_digits(value)
    match = _MOBILE_PREFIX_PATTERN.fullmatch(digits)
    return match[1][:2] + match[2] if match else digits


def get_calling_code(value: str) -> str:
    """Return the country calling code of `value`, or "" if it is not a possible phone number."""
    return _parse_normalized_number(value).calling_code


def get_region(value: str) -> str:
    """Return the region code of `value`, such as "US", or its calling code if it is unassigned."""
    number = _parse_normalized_number(value)
    return number.region or number.calling_code


def _parse_normalized_number(value: str) -> _ParsedPhoneNumber:
    return _parse_number(f"+{normalize_phone_number(value)[:_MAX_NUMBER_LENGTH]}", None)


def _resolve_digits(value: str) -> str:
    """Return the E.164 digits of `value`, or its plain digits if it is not a phone number.

    A view may parse `value`, or only extract its digits. Return "" if those two methods produce
    different valid numbers, or if `value` is longer than `_MAX_TEXT_LENGTH`.
    """
    if len(value) > _MAX_TEXT_LENGTH:
        return ""
    text, region = normalize_text(value), _get_default_region()
    main_number = _EXTENSION_SEPARATOR.split(text, 1)[0]
    if len(_extract_digits(main_number)) < _MIN_DIGIT_COUNT:
        main_number = text
    parsed_digits = ""
    if len(value) <= _MAX_NUMBER_LENGTH:
        parsed_digits = _parse_number(value, region).valid_digits
    possible_digits = ""
    for variant in _iter_digit_variants(main_number, text):
        number = _parse_number(variant, region)
        if number.valid_digits:
            is_ambiguous = parsed_digits not in ("", number.valid_digits)
            return "" if is_ambiguous else number.valid_digits
        possible_digits = possible_digits or number.possible_digits
    return parsed_digits or possible_digits or _extract_digits(main_number)


def _iter_digit_variants(*texts: str) -> Iterator[str]:
    """Yield the digits of each of `texts`, so that filler characters cannot change the key.

    Yield them in national format if the text has no "+", and always in international format.
    """
    for text in texts:
        digits = _extract_digits(text)[:_MAX_NUMBER_LENGTH]
        if "+" not in text:
            yield digits
        yield "+" + digits.removeprefix("00")  # the international prefix of most regions


@lru_cache(maxsize=4096)
def _parse_number(text: str, region: str | None) -> _ParsedPhoneNumber:
    import phonenumbers  # noqa: PLC0415 - a slow import that only the `phone` filter needs

    try:
        number = phonenumbers.parse(text, region)
    except phonenumbers.NumberParseException:
        return _ParsedPhoneNumber()
    digits = f"{number.country_code}{phonenumbers.national_significant_number(number)}"
    origin = str(number.country_code), phonenumbers.region_code_for_number(number) or ""
    if phonenumbers.is_valid_number(number):
        return _ParsedPhoneNumber(digits, "", *origin)
    length_result = phonenumbers.is_possible_number_with_reason(number)
    if length_result != phonenumbers.ValidationResult.IS_POSSIBLE:
        return _ParsedPhoneNumber()
    return _ParsedPhoneNumber("", digits, *origin)


def _get_default_region() -> str | None:
    """Return `PHONENUMBER_DEFAULT_REGION`, or else the country in `LANGUAGE_CODE`, or None."""
    country_match = re.search(r"[-_]([a-z]{2})$", settings.LANGUAGE_CODE.lower())
    language_region = country_match[1] if country_match else None
    region = getattr(settings, "PHONENUMBER_DEFAULT_REGION", None) or language_region
    return region.strip().upper() if region else None


def _extract_digits(text: str) -> str:
    """Return the decimal digits in `text`, converted to ASCII."""
    digits = re.sub(r"\D+", "", text)
    return digits if digits.isascii() else "".join(str(int(digit)) for digit in digits)
