"""The Lua scripts of the Redis store, and the encoding of their arguments and replies."""

from collections.abc import Sequence
from functools import lru_cache
from importlib.resources import files
from struct import Struct

from django_ratelimiter.core.algorithms import LogEntry, get_next_window_end, pack_log
from django_ratelimiter.core.calendar_windows import get_origin_ms, get_window
from django_ratelimiter.core.keys import (
    get_adjustment_ids_key,
    get_extension_key,
    get_leases_key,
    get_shard_prefix,
)
from django_ratelimiter.core.specs import EXTENSION_ALGORITHMS
from django_ratelimiter.core.types import (
    Adjustment,
    AdjustmentId,
    Algorithm,
    CounterSpec,
    CounterStatus,
    Decision,
    DecisionSource,
    PermitRequest,
    PreparedBatch,
    WindowedCommand,
    new_tuple,
)
from django_ratelimiter.transport.protocol import Script

#: The prelude of the scripts that need the time. It defines `now_us` and `now_ms`.
SERVER_CLOCK_LUA = files().joinpath("clock.lua").read_bytes()

# The parts of each script, which follow requests.lua.
ACQUISITION_FILES = "fast_path.lua", "counters.lua", "decisions.lua", "acquire_permits.lua"
DIRECT_CALL_FILES = "read_pause.lua", *ACQUISITION_FILES
RESERVATION_FILES = (
    "read_pause.lua",
    "counters.lua",
    "decisions.lua",
    "archives.lua",
    "reserve_permits.lua",
)
ADJUSTMENT_FILES = "counters.lua", "archives.lua", "adjust_permits.lua"

_REQUEST_STRUCT = Struct("<xBB9d?")  # follows the counter's name
_CALENDAR_STRUCT, _DURATION_STRUCT = Struct("<2d"), Struct("<d")
_STATUS_STRUCT = Struct("<6q")
_unpack_status, _STATUS_SIZE = _STATUS_STRUCT.unpack_from, _STATUS_STRUCT.size
_STORE = DecisionSource.STORE
#: The end of a `WindowedCommand`: its last argument, the app's time, at a fixed width.
_TIME_SUFFIX = b"%015d\r\n"


@lru_cache
def load_script(*filenames: str, prelude: bytes = b"") -> Script:
    """Return the script that consists of `prelude`, followed by the files."""
    return Script(prelude + b"".join(files().joinpath(name).read_bytes() for name in filenames))


def encode_acquisition(script: Script, batch: PreparedBatch, now_ms: int) -> bytes:
    """Return the command that acquires `batch`, and cache on `batch` what can be reused."""
    command = batch.windowed_command
    if command is None or now_ms not in command.valid_range_ms:
        keys, packed_requests, valid_until_ms = _encode_requests(batch, now_ms)
        if valid_until_ms is None:
            batch.command = script.encode_call(keys, packed_requests)
            return batch.command
        placeholder = _TIME_SUFFIX % 0
        payload = script.encode_call(keys, packed_requests, placeholder.rstrip())
        command = WindowedCommand(payload.removesuffix(placeholder), range(now_ms, valid_until_ms))
        batch.windowed_command = command
    return command.payload + _TIME_SUFFIX % now_ms


def encode_reservation(
    script: Script, batch: PreparedBatch, delay_range_ms: range, now_ms: int
) -> bytes:
    """Return the command that reserves `batch`. Cache it there, unless it depends on `now_ms`."""
    keys, packed_requests, valid_until_ms = _encode_requests(batch, now_ms)
    arguments = packed_requests, now_ms, "reserve", delay_range_ms.start, delay_range_ms.stop
    command = script.encode_call(keys, *arguments)
    batch.command = command if valid_until_ms is None else None
    return command


def encode_peek(script: Script, batch: PreparedBatch, now_ms: int) -> bytes:
    keys, packed_requests, _ = _encode_requests(batch, now_ms)
    return script.encode_call(keys, packed_requests, now_ms, "peek")


def encode_adjustments(
    script: Script,
    adjustments: Sequence[Adjustment],
    adjustment_id: AdjustmentId | None,
    now_ms: int,
) -> bytes:
    keys: list[str] = []
    packed_requests = b""
    for status, amount, expires_at_ms in adjustments:
        request = status.permit_request
        window_end_ms = get_next_window_end(request, now_ms)
        keys += _get_redis_keys(request, window_end_ms, needs_markers=True)
        packed_requests += _pack_request(
            request.spec,
            amount,
            window_end_ms,
            status.window_id,
            status.acquired_at_us,
            expires_at_ms,
        ) + _pack_calendar_fields(request, now_ms)
    if adjustment_id is None:
        return script.encode_call(keys, packed_requests, now_ms, "adjust")
    keys.append(get_adjustment_ids_key(keys[0]))
    return script.encode_call(keys, packed_requests, now_ms, "adjust", *adjustment_id)


def encode_import(
    script: Script, target: PermitRequest, entries: Sequence[LogEntry], now_ms: int
) -> bytes:
    window_end_ms = get_next_window_end(target, now_ms)
    keys = _get_redis_keys(target, window_end_ms, needs_markers=True)
    packed_request = _pack_request(target.spec, 0, window_end_ms)
    packed_request += _pack_calendar_fields(target, now_ms)
    return script.encode_call(keys, packed_request, now_ms, "import", pack_log(entries))


def decode_decision(batch: PreparedBatch, reply: bytes, now_ms: int) -> Decision:
    """Decode the reply to an acquisition, a reservation or a peek."""
    statuses, offset = [], 1
    for request in batch.requests:
        fields = (request, _STORE) + _unpack_status(reply, offset)  # noqa: RUF005 - faster
        statuses.append(new_tuple(CounterStatus, fields))
        offset += _STATUS_SIZE
    if batch.delay_range_ms is None:
        return Decision(batch, statuses, reply[0] == 1, now_ms, {})
    delay_ms = int.from_bytes(reply[offset:], "little")
    return Decision(batch, statuses, reply[0] == 1, now_ms + delay_ms, {}, False, delay_ms)


def _encode_requests(batch: PreparedBatch, now_ms: int) -> tuple[list[str], bytes, int | None]:
    """Return the script's keys and requests, and the earliest end of any window that they name."""
    keys: list[str] = []
    packed_requests, valid_until_ms = b"", None
    pack = _pack_request if batch.lease_id else _pack_cached_request
    for request in batch.requests:
        window_end_ms = get_next_window_end(request, now_ms)
        keys += _get_redis_keys(request, window_end_ms)
        packed_requests += pack(request.spec, request.cost, window_end_ms, batch.lease_id)
        if window_end_ms:
            valid_until_ms = min(valid_until_ms or window_end_ms, window_end_ms)
            packed_requests += _pack_calendar_fields(request, now_ms)
    return keys, packed_requests, valid_until_ms


def _get_redis_keys(
    request: PermitRequest, window_end_ms: int | None, needs_markers: bool = False
) -> list[str]:
    """Return the keys of `request`, in the order that the script documents."""
    key, spec = request.key, request.spec
    keys = [key]
    if spec.algorithm is Algorithm.ALIGNED:
        index_key = get_shard_prefix(key)
        keys = [f"{index_key}:{spec.name}:{window_end_ms}", index_key, key]
    if needs_markers or spec.algorithm in EXTENSION_ALGORITHMS:
        keys.append(get_extension_key(key))
    if spec.algorithm is Algorithm.CONCURRENT:
        keys.append(get_leases_key(key, spec.name))
    return keys


def _pack_request(
    spec: CounterSpec,
    cost: int,
    window_end_ms: int | None,
    window_id: int = 0,
    acquired_at_us: int = 0,
    expires_at_ms: int = 0,
) -> bytes:
    name = spec.name.encode()
    fields = _REQUEST_STRUCT.pack(
        name[-1],  # the algorithm's code
        len(spec.later_bans_ms),
        spec.limit,
        cost,
        window_end_ms or 0,
        spec.period.duration_ms,
        spec.capacity,
        spec.ban_ms,
        window_id,
        acquired_at_us,
        expires_at_ms,
        spec.is_soft,
    )
    return name + fields + b"".join(map(_DURATION_STRUCT.pack, spec.later_bans_ms))


def _pack_calendar_fields(request: PermitRequest, now_ms: int) -> bytes:
    if request.spec.algorithm is not Algorithm.CALENDAR:
        return b""
    window = get_window(now_ms, request.spec.period, request.anchor)
    return _CALENDAR_STRUCT.pack(window.start_ms, get_origin_ms(request.anchor))


_pack_cached_request = lru_cache(maxsize=4096)(_pack_request)
