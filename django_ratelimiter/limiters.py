"""`Limiter`: the direct calls, each with a sync and an async variant."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from typing import Literal, TypedDict, Unpack

from django_ratelimiter.core.calendar_windows import AnchorValue
from django_ratelimiter.core.errors import ConfigurationError
from django_ratelimiter.core.keys import get_key_variants, normalize_key
from django_ratelimiter.core.rates import Seconds, validate_integer
from django_ratelimiter.core.receipts import parse_receipt
from django_ratelimiter.core.result import Reservation, Result, build_reservation, get_decisions
from django_ratelimiter.core.specs import (
    DEFAULT_HOLD,
    Ban,
    build_concurrency_spec,
    hash_group,
    parse_algorithm,
    parse_outage_policy,
)
from django_ratelimiter.core.types import (
    Decision,
    OutagePolicy,
    PermitRequest,
    PreparedBatch,
    get_strictest_status,
)
from django_ratelimiter.engine import pacing
from django_ratelimiter.engine.cancellation import ThreadTracker
from django_ratelimiter.engine.direct_calls import (
    CallKind,
    build_call_key,
    build_requests,
    parse_max_wait,
    parse_pause_duration,
    validate_key,
)
from django_ratelimiter.engine.engine import Engine, build_unread_decision
from django_ratelimiter.engine.leases import is_lease, is_rate_permit
from django_ratelimiter.engine.reporting import RejectionReporter
from django_ratelimiter.engine.thresholds import ThresholdNotifier
from django_ratelimiter.exceptions import LimitException, Message
from django_ratelimiter.executors import ASYNC, SYNC, Executor, make_sync_and_async, run_sync
from django_ratelimiter.stores.atomic import AtomicStore, adapt_store, build_unsupported_error
from django_ratelimiter.stores.base import BaseStore


class HitOptions(TypedDict, total=False):
    cost: int
    algorithm: str | None
    burst: int | None
    ban: Ban | None
    group: str | None
    anchor: AnchorValue | None
    on_outage: str | None
    soft: bool
    thresholds: Iterable[float] | None
    store: Literal["database"] | None


class SlotOptions(TypedDict, total=False):
    timeout: Seconds | None
    hold: str | Seconds
    group: str | None
    message: Message
    on_outage: str | None
    store: Literal["database"] | None


class Limiter:
    """Counts hits on keys. A failure of the store raises nothing: the outage policy applies.

    Args:
        store: A `RedisStore`, a `CacheStore`, or an implementation of `AtomicStore`.
        clock: Returns Unix seconds; by default `time.time`.
        namespace: Separates limiters that share a store.
        algorithm: The algorithm of the calls that name none.
        on_outage: "local", "allow" or "deny".
        exception: The class that `check` and `slot` raise.
        enable: If False, every hit is allowed and nothing is counted.

    Raises:
        TypeError: `store` is not a store.
        ImproperlyConfigured: `algorithm` or `on_outage` is unknown.
    """

    def __init__(
        self,
        store: BaseStore | AtomicStore,
        clock: Callable[[], float] | None = None,
        namespace: str = "limiter",
        *,
        algorithm: str = "fixed",
        on_outage: str = "local",
        exception: type[Exception] = LimitException,
        enable: bool = True,
    ) -> None:
        self.engine = Engine(
            adapt_store(store),
            clock or time.time,
            namespace,
            default_algorithm=parse_algorithm(algorithm),
            on_outage=parse_outage_policy(on_outage) or OutagePolicy.LOCAL,
            is_enabled=enable,
        )
        self._reporter = RejectionReporter(self.engine, exception)
        self._thresholds = ThresholdNotifier(self.engine)

    async def _hit(
        self,
        executor: Executor,
        key: str,
        rate: int | str,
        period: Seconds | None = None,
        **options: Unpack[HitOptions],
    ) -> Result:
        """Count a hit on `key` if `rate` allows it.

        Args:
            key: Plain text, not a template.
            rate: A rate such as "5/m" or "1/m; 5/d"; or a number, followed by `period`.
            period: Seconds or a timedelta.
            **options: `cost`, `algorithm`, `burst`, `ban`, `group`, `anchor`, `on_outage`, `soft`,
                `thresholds` and `store`.

        Returns:
            A result that is true if the hit was allowed.

        Raises:
            ImproperlyConfigured: An argument is invalid.
        """
        engine = self.engine
        batch = engine.prepare_batch(
            build_requests(engine, CallKind.HIT, key, rate, period, **options)
        )
        operation = engine.start_operation(executor)
        if not engine.is_enabled:
            return Result((build_unread_decision(operation, batch),))
        decision = await engine.acquire_permits(operation, batch)
        if not decision.is_acquired or "thresholds" in options:
            await self._report_decision(executor, decision)
        return Result((decision,))

    async def _attempt(
        self,
        executor: Executor,
        key: str,
        rate: int | str,
        period: Seconds | None = None,
        **options: Unpack[HitOptions],
    ) -> bool:
        """Call `hit` with the same arguments, and return True if the hit was allowed."""
        return bool(await self._hit(executor, key, rate, period, **options))

    async def _check(
        self,
        executor: Executor,
        key: str,
        rate: int | str,
        period: Seconds | None = None,
        message: Message = None,
        **options: Unpack[HitOptions],
    ) -> Result:
        """Call `hit`, and return its result. Raise the configured exception if it is rejected.

        `message` is the text of that exception. The other arguments are those of `hit`.
        """
        result = await self._hit(executor, key, rate, period, **options)
        self._raise_if_rejected(result, message)
        return result

    async def _peek(
        self,
        executor: Executor,
        key: str,
        rate: int | str,
        period: Seconds | None = None,
        **options: Unpack[HitOptions],
    ) -> Result:
        """Return the result that `hit` would have, without counting or starting a ban."""
        batch = self.engine.prepare_batch(
            build_requests(self.engine, CallKind.HIT, key, rate, period, **options)
        )
        operation = self.engine.start_operation(executor)
        return Result((await self.engine.peek_permits(operation, batch),))

    async def _reserve(
        self,
        executor: Executor,
        key: str,
        rate: int | str,
        period: Seconds | None = None,
        *,
        max_delay: Seconds | None = None,
        **options: Unpack[HitOptions],
    ) -> Reservation:
        """Reserve the earliest time at which `hit` would be allowed, behind earlier reservations.

        The arguments are those of `hit`. The algorithm is "sliding" by default.

        Returns:
            The reservation, which `refund` cancels. It is false, and reserves nothing, if the delay
            would exceed `max_delay` (seconds or a timedelta).

        Raises:
            ImproperlyConfigured: An argument is invalid.
        """
        requests = build_requests(self.engine, CallKind.RESERVATION, key, rate, period, **options)
        max_delay_ms = parse_max_wait("max_delay", max_delay)
        decision = await pacing.reserve_permits(executor, self.engine, requests, max_delay_ms)
        self.engine.statistics.record_decision(decision)
        if not decision.is_acquired or "thresholds" in options:
            await self._report_decision(executor, decision)
        return build_reservation(decision)

    async def _acquire(
        self,
        executor: Executor,
        key: str,
        rate: int | str,
        period: Seconds | None = None,
        *,
        timeout: Seconds | None = None,
        **options: Unpack[HitOptions],
    ) -> Result:
        """Call `reserve` with the same arguments, and sleep until the work may start.

        Returns:
            The result. It is false, at once, if the wait would exceed `timeout` (seconds or a
            timedelta).

        Raises:
            ImproperlyConfigured: An argument is invalid.
        """
        requests = build_requests(self.engine, CallKind.RESERVATION, key, rate, period, **options)
        timeout_ms = parse_max_wait("timeout", timeout)
        decisions = await pacing.wait_for_permits(executor, self.engine, requests, timeout_ms)
        self.engine.statistics.record_decision(decisions[-1])
        await self._report_decision(executor, decisions[-1])
        return Result(decisions)

    async def _pause(self, executor: Executor, key: str, duration: str | Seconds) -> None:
        """Make every direct call on `key` wait or be rejected, in all processes.

        A pause never shortens an earlier one. `reset` ends it.

        Args:
            key: The key of those calls.
            duration: Seconds, a timedelta, or the text of a Retry-After header.

        Raises:
            ImproperlyConfigured: `duration` is invalid, or the store is an `AtomicStore`.
        """
        engine, operation = self.engine, self.engine.start_operation(executor)
        duration_ms = parse_pause_duration(duration, operation.now_ms)
        for routed_key in engine.store.list_routes(
            normalize_key(validate_key(key), engine.namespace)
        ):
            if not (store := engine.store.select_store(routed_key)).supports_reservations:
                raise build_unsupported_error(store.name, "pause()")
            if duration_ms and engine.is_enabled:
                await engine.adjuster.pause_key(
                    operation, routed_key, operation.now_ms + duration_ms
                )

    async def _refund(self, executor: Executor, result: Result | str | None) -> bool:
        """Refund the hit of `result`. Return and raise as `settle(result, 0)` does."""
        return await self._settle(executor, result, 0)

    async def _settle(self, executor: Executor, result: Result | str | None, cost: int) -> bool:
        """Set the final `cost` of a hit.

        Args:
            result: What the hit returned; or its receipt, which is None if nothing was counted.
            cost: The whole cost, in place of the one that was counted.

        Returns:
            False if that hit was not counted, or has been settled or refunded before; and if the
            receipt is invalid or expired.

        Raises:
            ImproperlyConfigured: `cost` is negative, or `result` is a pickled copy.
        """
        validate_integer("cost", cost, minimum=0)
        operation = self.engine.start_operation(executor)
        if isinstance(result, Result):
            if not (decisions := get_decisions(result)):
                raise ConfigurationError(
                    "`result` is a copy. Pass the object that hit() returned, or its `receipt`."
                )
        else:
            decisions = self._parse_receipt(result, operation.now_ms)
        return await self._thresholds.settle_permits(operation, decisions, cost, is_rate_permit)

    async def _attempts(self, executor: Executor, key: str, *, group: str | None = None) -> int:
        """Return the allowed plus the rejected cost in the busiest counter of `key` and `group`.

        Raises:
            TypeError: `key` is not a string.
        """
        operation = self.engine.start_operation(executor)
        for hashed_key in self._hash_key_variants(key):
            usages = []
            for routed_key in self.engine.store.list_routes(hashed_key):
                usages += await self.engine.read_usage(operation, routed_key, _to_filter(group))
            if usages:
                return max(usage.used + usage.rejected_count for usage in usages)
        return 0

    async def _reset(self, executor: Executor, key: str, *, group: str | None = None) -> bool:
        """Delete the counters and bans of `key`, or only of `group`. Return False if none exist.

        Raises:
            TypeError: `key` is not a string.
        """
        operation = self.engine.start_operation(executor)
        for hashed_key in self._hash_key_variants(key):
            usages = []
            for routed_key in self.engine.store.list_routes(hashed_key):
                usages += await self.engine.reset_counters(operation, routed_key, _to_filter(group))
            if usages:
                await self.engine.announce_resets(operation, [(hashed_key, _to_filter(group))])
                return True
        return False

    hit, ahit = make_sync_and_async(_hit)
    attempt, aattempt = make_sync_and_async(_attempt)
    check, acheck = make_sync_and_async(_check)
    peek, apeek = make_sync_and_async(_peek)
    reserve, areserve = make_sync_and_async(_reserve)
    pause, apause = make_sync_and_async(_pause)
    acquire, aacquire = make_sync_and_async(_acquire)
    refund, arefund = make_sync_and_async(_refund)
    settle, asettle = make_sync_and_async(_settle)
    attempts, aattempts = make_sync_and_async(_attempts)
    reset, areset = make_sync_and_async(_reset)

    @contextmanager
    def slot(self, key: str, number: int, **options: Unpack[SlotOptions]) -> Iterator[Result]:
        """Hold one of the `number` concurrency slots of `key` while the block runs.

        Args:
            **options: `timeout`, the time to wait for a free slot (0 by default, None for no
                limit); and `hold`, `group`, `message`, `on_outage` and `store`.

        Yields:
            The result of acquiring the slot.

        Raises:
            LimitException: All slots are in use. The class is the configured exception.
        """
        result = run_sync(self._acquire_lease(SYNC, key, number, **options))
        try:
            yield result
        finally:
            run_sync(self._release_lease(result, SYNC))

    @asynccontextmanager
    async def aslot(
        self, key: str, number: int, **options: Unpack[SlotOptions]
    ) -> AsyncIterator[Result]:
        """The async variant of `slot`."""
        result = await self._acquire_lease(ASYNC, key, number, **options)
        tracker, is_deferred = ThreadTracker(), False
        try:
            yield result
        except asyncio.CancelledError as error:
            is_deferred = await tracker.defer_completion(
                error, self.engine, get_decisions(result), partial(self._release_lease, result)
            )
            raise
        finally:
            tracker.close()
            if not is_deferred:
                await self._release_lease(result, ASYNC)

    async def _acquire_lease(
        self,
        executor: Executor,
        key: str,
        number: int,
        hold: str | Seconds = DEFAULT_HOLD,
        group: str | None = None,
        message: Message = None,
        on_outage: str | None = None,
        store: str | None = None,
        timeout: Seconds | None = 0,
    ) -> Result:
        engine = self.engine
        spec = build_concurrency_spec("number", number, hold, group or "", on_outage, store)
        request = PermitRequest(build_call_key(engine, key, store), spec, 1)
        timeout_ms = parse_max_wait("timeout", timeout)
        if not engine.is_enabled:
            operation = engine.start_operation(executor)
            return Result((build_unread_decision(operation, PreparedBatch((request,))),))
        decision = await pacing.wait_for_lease(executor, engine, request, timeout_ms)
        await self._report_decision(executor, decision)
        result = Result((decision,))
        self._raise_if_rejected(result, message)
        return result

    async def _release_lease(self, result: Result, executor: Executor) -> None:
        operation = self.engine.start_operation(executor)
        await self.engine.settle_permits(operation, get_decisions(result), 0, is_lease)

    def _parse_receipt(self, receipt: object, now_ms: int) -> list[Decision]:
        if receipt is None:
            return []
        if not isinstance(receipt, str):
            raise TypeError(
                f"`result` must be a Result or a receipt, got {type(receipt).__name__}."
            )
        decisions = parse_receipt(receipt, now_ms)
        for decision in decisions:
            store = self.engine.store.select_store(decision.batch.routing_key)
            if not store.supports_adjustment_ids:
                raise build_unsupported_error(store.name, "receipts")
        return decisions

    async def _report_decision(self, executor: Executor, decision: Decision) -> None:
        """Log and signal any rejection, and signal any thresholds that were reached."""
        status = get_strictest_status(decision.statuses)
        if status.retry_after_ms:
            name, result = status.permit_request.limit_name, Result((decision,))
            await self._reporter.report_rejection(executor, name, status, result)
        if any(request.spec.thresholds for request in decision.batch.requests):
            await self._thresholds.report_decision(
                self.engine.start_operation(executor), decision, None
            )

    def _raise_if_rejected(self, result: Result, message: Message) -> None:
        if callable(message):
            raise ConfigurationError("A direct call has no request, so `message` must be text.")
        if not result:
            (decision,) = get_decisions(result)
            status = get_strictest_status(decision.statuses)
            raise self._reporter.build_rejection_error(status, result, message)

    def _hash_key_variants(self, key: str) -> list[str]:
        """Return the hash of `key`, then those of its normalized forms."""
        variants = get_key_variants(validate_key(key))
        return [normalize_key(variant, self.engine.namespace) for variant in variants]


def _to_filter(group: str | None) -> str:
    return "" if group is None else hash_group(group)
