"""Plain Celery."""

import functools

from tests.harness.fleet import configured_app

from .common import add_common_tasks, base_app


def make_app(config):
    app, note = base_app(config)
    add_common_tasks(app, note)

    @functools.cache
    def limiter():
        import limits

        storage = limits.storage.RedisStorage(config["broker_url"])
        return limits.strategies.MovingWindowRateLimiter(storage), limits.parse(f"{config['rate']}/second")

    @app.task(name="limited", bind=True, shared=False, max_retries=None)
    def limited(self, tenant, number=0):
        """The usual recipe: ask a shared limiter, and retry with a countdown if it says no."""
        window, rate = limiter()
        note("delivered")
        if not window.hit(rate, "shared"):
            raise self.retry(countdown=1)
        note("ran", tenant=tenant, number=number)

    return app


app = configured_app(make_app)
