import asyncio
import shlex

import pytest

from adcp_http import ConfigError
from adcp_http.store import Owner, Put, open_store
from tests.support.docs import examples
from tests.support.operating import run_here

PAGE = "docs/moving.md"


async def stored_in(url, *writes):
    store = open_store(url)
    store.belong_to(Owner("acme-sales", serving=True))
    try:
        await store.commit(writes)
        return await store.get("doc/a")
    finally:
        await store.close()


@pytest.mark.slow
def test_the_commands_move_back_up_and_restore(postgresql_url, capsys):
    asyncio.run(stored_in("sqlite:///.adcp/store.db", Put("doc/a", b"sold")))
    for line in "".join(examples(PAGE, "sh")).splitlines():
        words = shlex.split(line.replace("postgresql://adcp@db.internal/adcp", postgresql_url))
        status, out, err = run_here(capsys, *words[1:])
        assert status == 0 and out, err

    for url in postgresql_url, f"{postgresql_url}?namespace=restored":
        assert asyncio.run(stored_in(url)) == [b"sold"]


async def test_the_job_makes_a_backup(tmp_path):
    exec(*examples(PAGE, "python"), names := {})
    try:
        assert await names["server"].jobs.run_due() == {"back_up": "completed"}
    finally:
        await names["server"].close()

    [file] = tmp_path.glob("backups/*")  # With no log beside it, so it can be carried off alone.
    with pytest.raises(ConfigError, match="it is a backup of"):
        await stored_in(f"sqlite:///{file}")
