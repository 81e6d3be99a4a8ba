"""A token budget that is charged an estimate, and then corrected by what the model really used.

celery -A examples.costs worker
python -m examples.costs
"""

import os

from celery import Celery, group
from redis import Redis

from celery_tenancy import RateLimit, RateLimiter, TenantTask

REDIS_URL = os.environ.get("REDIS_URL", "redis://localhost:6379/0")
app = Celery("costs", broker=REDIS_URL, backend=REDIS_URL)

QUOTA = "10000/month"
TOKENS = RateLimit(QUOTA, name="tokens", by="tenant", cost="max_tokens")


@app.task(base=TenantTask, name="summarise", bind=True, tenant_key="account", limits=[TOKENS])
def summarise(self, account, text, max_tokens):
    summary = text.split()[:max_tokens]  # stands for the model, at one token a word
    self.report_cost(TOKENS, len(summary))
    return " ".join(summary)


if __name__ == "__main__":
    # The estimates come to twice the quota, but each refund lets the next task start.
    group(summarise.s("acme", "word " * 100, 4000) for _ in range(5)).delay().get()
    quota = RateLimiter(Redis.from_url(REDIS_URL), QUOTA, name="tokens")
    print(f"{quota.check('acme').remaining:.0f} tokens are left this month.")
