"""The Redis protocol (RESP): encoding commands and parsing replies."""

import re
import select
import sys
from collections.abc import Callable, Sequence
from hashlib import sha1
from typing import Any, ClassVar

import hiredis
from redis import exceptions as errors

from django_ratelimiter.core.errors import StoreError

#: A parsed reply: bytes, an integer, None, or a list of those.
type Reply = Any

#: The exceptions that the network, Redis or a credential provider can raise.
TRANSPORT_ERRORS = errors.RedisError, OSError, StoreError

_RETRYABLE_CODES = "NOSCRIPT", "ASK", "MOVED", "TRYAGAIN", "CROSSSLOT"
#: With these, a node rejects a command before running it.
_REJECTION_CODES = "BUSY", "CLUSTERDOWN", "LOADING", "MASTERDOWN", "NOAUTH", "NOPERM", "WRONGPASS"
#: These abort a script at its first write. Redis 6 puts the code after a prefix and a hyphen.
_WRITE_ERROR_PATTERN = re.compile(r"(^|-)(OOM|READONLY|NOREPLICAS|MISCONF) ")

encode_command: Callable[[Any], bytes] = hiredis.pack_command


class ReplyError(StoreError):
    """An error reply from Redis. Its message starts with the error code."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.rejects_only_writes = bool(_WRITE_ERROR_PATTERN.search(message))
        is_rejected = self.rejects_only_writes or self.code in _REJECTION_CODES + _RETRYABLE_CODES
        self.may_have_run = self.is_specific_to_command = not is_rejected

    @property
    def code(self) -> str:
        return str(self).partition(" ")[0]


class RetryableReplyError(ReplyError):
    """An error reply after which the command has not run, and the connection is still usable."""


class Script:
    """A Lua script that is called by its SHA-1 digest."""

    _instances: ClassVar[list[Script]] = []

    def __init__(self, source: bytes) -> None:
        self.source = source
        self._sha = sha1(source, usedforsecurity=False).hexdigest()
        self._instances.append(self)

    def encode_call(self, keys: Sequence[str], *args: str | bytes | int) -> bytes:
        """Return the encoded EVALSHA command for `keys` and `args`."""
        return encode_command(("EVALSHA", self._sha, len(keys), *keys, *args))

    @classmethod
    def convert_to_eval(cls, command: bytes) -> bytes:
        """Return the EVALSHA `command` as EVAL, for a node that replied NOSCRIPT."""
        for script in cls._instances:
            # Remove the array header, "*2", to match the first two arguments of any command.
            evalsha_arguments = encode_command(("EVALSHA", script._sha)).removeprefix(b"*2")
            if evalsha_arguments in command:
                eval_arguments = encode_command(("EVAL", script.source)).removeprefix(b"*2")
                return command.replace(evalsha_arguments, eval_arguments, 1)
        return command


def create_reader() -> hiredis.Reader:
    """Return a reply parser. It returns an error reply as a `ReplyError`, without raising it."""
    return hiredis.Reader(errors.InvalidResponse, _create_reply_error)


def _create_reply_error(message: str) -> ReplyError:
    error = ReplyError(message)
    return RetryableReplyError(message) if error.code in _RETRYABLE_CODES else error


def create_poller(descriptor: int) -> Callable[[int], object]:
    """Return a function that, called with timeout 0, is truthy if `descriptor` is readable."""
    if sys.platform == "win32":
        return lambda timeout: select.select([descriptor], [], [], timeout)[0]
    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    return poller.poll
