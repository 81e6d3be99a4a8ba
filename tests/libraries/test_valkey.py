"""The limiters, on valkey-py's clients."""

import asyncio

import pytest
import redis.asyncio
import valkey.asyncio

from celery_tenancy import AsyncRateLimiter, ConfigurationError, RateLimiter


def test_both_clients_share_a_budget(redis_server):
    async def acquire():
        async with valkey.asyncio.Valkey.from_url(redis_server.url) as client:
            return await AsyncRateLimiter(client, "2/h").acquire()

    assert RateLimiter(valkey.Valkey.from_url(redis_server.url), "2/h").acquire().remaining == 1
    redis_server.client.script_flush()
    assert asyncio.run(acquire()).remaining == 0


def test_a_client_of_the_wrong_kind_is_named():
    for limiter, client in (
        (RateLimiter, valkey.asyncio.Valkey()),
        (AsyncRateLimiter, redis.Redis()),
        (RateLimiter, ""),
    ):
        with pytest.raises(ConfigurationError, match="takes a blocking Redis or Valkey client"):
            limiter(client, "2/h")
