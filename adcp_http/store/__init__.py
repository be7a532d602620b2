"""Storage: one small interface, on SQLite, Redis or PostgreSQL."""

from adcp_http.store.backends.urls import hide_password
from adcp_http.store.base import (
    Add,
    Check,
    Conflict,
    Delete,
    Identity,
    Listener,
    Notify,
    Operation,
    Owner,
    Put,
    Store,
    StoreUnavailable,
    delete_all,
    key_of,
    scan_all,
    scan_pages,
)
from adcp_http.store.opening import open_store

__all__ = [
    "Add",
    "Check",
    "Conflict",
    "Delete",
    "Identity",
    "Listener",
    "Notify",
    "Operation",
    "Owner",
    "Put",
    "Store",
    "StoreUnavailable",
    "delete_all",
    "hide_password",
    "key_of",
    "open_store",
    "scan_all",
    "scan_pages",
]
