import os
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from adcp_http.store import Add, open_store
from tests.support.docs import examples
from tests.support.services import RedisServer
from tests.support.worker import environment

PAGE = "docs/stores.md"


async def count_in(url):
    store = open_store(url)
    try:
        return await store.commit([Add("n", 1)])
    finally:
        await store.close()


def query_of_example(scheme):
    (line,) = [line for line in examples(PAGE, "ini") if f"MCP_STORE_URL={scheme}" in line]
    return urlsplit(line.strip().partition("=")[2]).query


def test_the_script_prints_what_the_page_shows():
    (script,) = examples(PAGE, "python")
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)

    assert [printed.stdout] == examples(PAGE, "text")


@pytest.mark.slow
def test_the_commands_encrypt_a_store():
    (commands,) = examples(PAGE, "sh")
    script = f"adcp-http check\nadcp-http webhooks rotate-key\n{commands}"
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    ran = subprocess.run(["sh", "-ec", script], env=environment(PATH=path), capture_output=True)

    assert b"Encrypted 1 records" in ran.stdout, ran.stderr


async def test_the_redis_settings_are_accepted():
    (settings,) = examples(PAGE, "conf")
    pairs = (line.replace("-", "_").split() for line in settings.splitlines())
    with RedisServer(**dict(pairs)) as server:
        assert await count_in(server.url) == [1]


async def test_the_waiver_admits_a_managed_redis():
    with RedisServer(rename_command="CONFIG renamed", appendfsync="everysec") as server:
        assert await count_in(f"{server.url}?{query_of_example('redis')}") == [1]


async def test_a_namespace_is_a_store_of_its_own(postgresql_url):
    assert await count_in(postgresql_url) == [1]
    assert await count_in(f"{postgresql_url}?{query_of_example('postgresql')}") == [1]
