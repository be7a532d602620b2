"""`server.operators`: the people who may sign in to the console, and their sign-ins.

operators/person/NAME      the hash of the password, and whether they may only look
operators/sign-in/DIGEST   whose sign-in it is. The browser alone has the token
operators/guesses/DIGEST   wrong passwords lately, from one address or for one name
"""

import hashlib
import re
import secrets
import unicodedata
from collections.abc import Callable
from datetime import UTC, datetime
from functools import cache
from typing import TYPE_CHECKING, TypeVar

import msgspec

from adcp_http import json
from adcp_http.actions import recording
from adcp_http.core.paging import DEFAULT_PAGE_SIZE, Page, scan_page
from adcp_http.store import Add, Check, Conflict, Delete, Put, Store, key_of
from adcp_http.threads import pool_for

if TYPE_CHECKING:
    from argon2 import PasswordHasher

Result = TypeVar("Result")

PEOPLE, SIGN_INS, GUESSES = "operators/person/", "operators/sign-in/", "operators/guesses/"

SIGN_IN_SECONDS = 12 * 3600
SHORTEST_PASSWORD = 12
GUESSING_SECONDS = 15 * 60
GUESSES_BY_ADDRESS = 10
GUESSES_BY_NAME = 100
"""Far above an address's, so that one stranger cannot lock an operator out."""

_NAME = re.compile(r"\w(?:[\w.@+' -]{0,62}[\w.])?")
_HASHES_AT_ONCE = 1
"""So strangers who guess from many addresses get one core at most."""


class Operator(msgspec.Struct, frozen=True):
    name: str
    view_only: bool
    added_at: datetime


class _Person(msgspec.Struct, frozen=True):
    operator: Operator
    password_hash: str


class _SignIn(msgspec.Struct, frozen=True):
    key: str
    person: str
    """A digest of the record, so that a sign-in ends with it, even if the name is added again."""


class TooManyGuesses(ValueError):
    def __init__(self) -> None:
        super().__init__(f"Too many wrong passwords. Try again in {GUESSING_SECONDS // 60} minutes")


class Operators:
    def __init__(self, store: Store) -> None:
        self._store = store

    async def add(self, name: str, password: str | None = None, *, view_only: bool = False) -> str:
        """Gives the password, which is made up if none is given. Only its hash is kept."""
        if not _NAME.fullmatch(name := _normal(name).strip()):
            raise ValueError(
                f"{name[:80]!r} cannot be an operator's name: write a name or an email address, "
                "of up to 64 characters"
            )
        if password is None:
            password = "-".join(secrets.token_hex(3) for _ in range(4))
        person = _Person(Operator(name, view_only, datetime.now(UTC)), await _hashed(password))
        key, noted = _key(name), recording("operators.add", name, view_only=view_only)
        try:
            await self._store.commit([Check(key, None), Put(key, json.encode(person)), *noted])
        except Conflict:
            raise ValueError(
                f"{name} is already an operator. If the password is lost, remove and add them again"
            ) from None
        return password

    async def list(
        self, *, limit: int = DEFAULT_PAGE_SIZE, cursor: str | None = None
    ) -> Page[Operator]:
        """In order of name."""
        page = await scan_page(self._store, PEOPLE, limit, cursor)
        return Page([_read(stored).operator for stored in page], page.cursor)

    async def remove(self, name: str) -> None:
        """Ends their sign-ins too, on every worker."""
        [stored] = await self._store.get(key := _key(name))
        if stored is None:
            raise LookupError(f"There is no operator named {name!r}")
        noted = recording("operators.remove", _read(stored).operator.name)
        await self._store.commit([Delete(key), *noted])

    async def change_password(self, name: str, old: str, new: str, *, client: str) -> None:
        """Ends their sign-ins. A wrong `old` counts as a guess from `client`."""
        if (stored := await self._guess(key := _key(name), old, client)) is None:
            raise ValueError("That is not your current password")
        person = _Person(operator := _read(stored).operator, await _hashed(new))
        noted = recording("operators.change_password", operator.name)
        try:
            await self._store.commit([Check(key, stored), Put(key, json.encode(person)), *noted])
        except Conflict:
            raise ValueError(f"{name} was removed or given another password just now") from None

    async def exist(self) -> bool:
        return bool(await self._store.scan(PEOPLE, limit=1))

    async def sign_in(self, name: str, password: str, *, client: str) -> str | None:
        """The token of a new sign-in, or None if the name or the password is wrong."""
        if (stored := await self._guess(key := _key(name), password, client)) is None:
            return None
        token, sign_in = secrets.token_urlsafe(32), _SignIn(key, _digest(stored.decode()))
        kept = Put(SIGN_INS + _digest(token), json.encode(sign_in), SIGN_IN_SECONDS)
        await self._store.commit([kept])
        return token

    async def _guess(self, key: str, password: str, client: str) -> bytes | None:
        """The operator's record, if that is their password."""
        # Counted before the check, so that guesses sent at once count too.
        counters = []
        for counted, most in (client, GUESSES_BY_ADDRESS), (key, GUESSES_BY_NAME):
            counters.append(guess := Add(GUESSES + _digest(counted), 1, GUESSING_SECONDS))
            if (await self._store.commit([guess], durable=False))[0] > most:
                raise TooManyGuesses
        [stored] = await self._store.get(key)
        if not await _in_thread(lambda: _matches(stored, password)):
            return None
        await self._store.commit([guess._replace(amount=-1) for guess in counters], durable=False)
        return stored

    async def signed_in(self, token: str) -> Operator | None:
        [found] = await self._store.get(SIGN_INS + _digest(token))
        if found is None:
            return None
        sign_in = msgspec.json.decode(found, type=_SignIn)
        [stored] = await self._store.get(sign_in.key)
        is_same = stored is not None and _digest(stored.decode()) == sign_in.person
        return _read(stored).operator if stored and is_same else None

    async def sign_out(self, token: str) -> None:
        await self._store.commit([Delete(SIGN_INS + _digest(token))])


_read = msgspec.json.Decoder(_Person).decode


def _key(name: str) -> str:
    """A phone's keyboard capitalises a name, and adds a space."""
    return PEOPLE + key_of(_normal(name).strip().casefold()[:100])


def _normal(text: str) -> str:
    return unicodedata.normalize("NFKC", text)


def _bytes(text: str) -> bytes:
    return _normal(text).encode(errors="surrogatepass")


def _digest(text: str) -> str:
    return hashlib.sha256(_bytes(text)).hexdigest()


@cache
def _hasher() -> "PasswordHasher":
    from argon2 import PasswordHasher

    # OWASP's Argon2id settings. The library's own take 64 MiB for each guess.
    return PasswordHasher(time_cost=2, memory_cost=19 * 1024, parallelism=1)


async def _hashed(password: str) -> str:
    if len(password) < SHORTEST_PASSWORD:
        raise ValueError(f"A password needs {SHORTEST_PASSWORD} characters or more")
    return await _in_thread(lambda: _hasher().hash(_bytes(password)))


def _matches(stored: bytes | None, password: str) -> bool:
    from argon2.exceptions import VerifyMismatchError

    if stored is None:
        _hasher().hash(_bytes(password))  # So an unknown name takes as long as a known one.
        return False
    try:
        return _hasher().verify(_read(stored).password_hash, _bytes(password))
    except VerifyMismatchError:
        return False


async def _in_thread(function: Callable[[], Result]) -> Result:
    pool = pool_for(_hasher, _HASHES_AT_ONCE)
    await pool.reserve()
    return await pool.run(function)
