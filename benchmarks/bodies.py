"""Time to extract a key from a large JSON body, relative to one `json.loads` call."""

import json
import re
import resource
import signal
from itertools import count

from django.test import RequestFactory

from benchmarks.harness import HIGH_LIMIT, ok_view, print_table, run_interleaved
from django_ratelimiter import ratelimit

BODY_SIZES = 250_000, 2_500_000
MAX_MEMORY_BYTES, TIMEOUT_SECONDS = 2**30, 300
COMBINING_MARKS = "\u0301\u0316" * 2000
#: Each body is a prefix, a fragment repeated up to the target size, and a suffix.
JSON_BODIES = {
    "Rows": ('{"mobile": "1", "rows": [', '{"id": 12345, "name": "a row"},', "0]}"),
    "Empty lists": ('{"mobile": "1", "rows": [', "[[]],", "0]}"),
    "Empty objects": ('{"mobile": "1", "rows": [', "{},", "0]}"),
    "Numbers": ('{"mobile": "1", "rows": [', "1.5e3,", "0]}"),
    "Duplicate member name": ('{"mobile": "1", ', '"a":0,', '"b": 0}'),
    "Duplicate key field": ("{", '"mobile":1,', '"b": 0}'),
    "Key field with combining marks": ("{", f'"mobile": "1{COMBINING_MARKS}",', '"b": 0}'),
    "Long string": ('{"mobile": "1", "text": "', "word ", '"}'),
    "Long key value": ('{"mobile": "', "1", '"}'),
    "Long non-ASCII key value": ('{"mobile": "', "é", '"}'),
}


def build_body(prefix, fragment, suffix, size):
    return (prefix + fragment * ((size - 100) // len(fragment.encode())) + suffix).encode()


def measure_key_extraction(body, key):
    """Return the limit's duration in milliseconds and its ratio to `json.loads`, formatted."""
    client_indexes, limited_view = count(), ratelimit(f"{HIGH_LIMIT}/h", key=key)(ok_view)

    def build_request():
        request = RequestFactory().post("/", body, "application/json")
        request.META["REMOTE_ADDR"] = f"11.0.0.{next(client_indexes) % 250}"
        assert request.body  # read the body before timing, as the view would read it too
        return request

    views = {
        "limit": lambda request: limited_view(request).content,
        "json": lambda request: json.loads(request.body),
    }
    durations_us = run_interleaved(views, build_request, rounds=7, batch_size=2, warmup_rounds=1)
    return (
        f"{durations_us['limit'] / 1000:.2f} ({durations_us['limit'] / durations_us['json']:.1f}x)"
    )


def main(server, arguments):
    resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    signal.alarm(TIMEOUT_SECONDS)
    rows = [
        [
            name,
            *(
                measure_key_extraction(build_body(*parts, size), "{mobile|phone}")
                for size in BODY_SIZES
            ),
        ]
        for name, parts in JSON_BODIES.items()
        if re.search(arguments.only, name, re.IGNORECASE)
    ]
    print_table(
        ["ms (ratio to json.loads)", *(f"{size // 1000:,} KB" for size in BODY_SIZES)], *rows
    )
