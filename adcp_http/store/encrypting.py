"""Brings every secret in a store under one key, beside running workers."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from adcp_http.store.base import Check, Encryption, Put, Store
from adcp_http.store.cipher import Cipher, encrypted_with, holds_secret
from adcp_http.store.identity import IDENTITY, out_of_service, read_identity
from adcp_http.store.maintenance import Maintenance, putting


@dataclass(frozen=True)
class EncryptedStore:
    key: str
    """The id of the one key that the store now needs."""
    records: int
    """How many had to be encrypted, or encrypted again."""


async def encrypt_secrets(store: Store, keys: Sequence[str]) -> EncryptedStore:
    """Changes to the first key. A worker that lacks it is refused from then on."""
    if not keys:
        raise ValueError("Set MCP_ENCRYPTION_KEYS first: `adcp-http store new-key` makes a key")
    cipher = Cipher(keys)
    return await _encrypt(store, cipher, cipher.newest)


async def finish_encrypting(store: Store, keys: Sequence[str]) -> None:
    """Encrypts what was stored before there was a key, or what a rotation left undone."""
    [stored] = await store.get(IDENTITY)
    if stored and (encryption := read_identity(stored).encryption) and not encryption.complete:
        await _encrypt(store, Cipher(keys), None)


async def _encrypt(store: Store, cipher: Cipher, key_id: str | None) -> EncryptedStore:
    """With no `key_id`, it keeps to the key that the store names."""
    raw = Maintenance(store)
    await store.probe()  # Refuses another agent's store, and one whose keys are missing.
    try:
        identity = await raw.identity()
        if identity is None:
            raise raw.changed()
        if identity.mark:
            raise raw.refusal(out_of_service(identity.mark))
        in_use = identity.encryption.keys if identity.encryption else ()
        key_id = key_id or in_use[0]
        begun = Encryption(tuple(dict.fromkeys([key_id, *in_use])), complete=False)
        await raw.set_identity(replace(identity, encryption=begun))
        # Whatever is written after this is under the new key, so one walk finds all that is not.
        await raw.run(lambda connection: connection.await_commits())
        records = 0
        async for page in raw.pages():
            commits: list[list[Check | Put]] = [
                [
                    Check(key, stored),
                    putting(key, cipher.encrypt(key, cipher.decrypt(key, stored), key_id), expires),
                ]
                for key, stored, expires in page
                if encrypted_with(stored) != key_id and holds_secret(key, stored)
            ]
            records += await raw.write(commits) if commits else 0
        done = Encryption((key_id,), complete=True)
        await raw.set_identity(replace(identity, encryption=done))
        return EncryptedStore(key_id, records)
    finally:
        await raw.close()
