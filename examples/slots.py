"""A daily digest and a run-once migration over a SQLite table.

python -m examples.slots             # makes the table
celery -A examples.slots worker -B
"""

import os
import sqlite3
from contextlib import closing
from datetime import timedelta

from celery import Celery

from celery_tenancy import SlotProcessor

app = Celery("slots", broker=os.environ.get("REDIS_URL", "redis://localhost:6379/0"))
DATABASE = os.environ.get("DATABASE", "users.sqlite3")
# Set CYCLE_SECONDS=60 to watch a whole day go by in a minute.
CYCLE = timedelta(seconds=float(os.environ.get("CYCLE_SECONDS", 86_400)))
USERS = 200


def sql(statement, *values):
    with closing(sqlite3.connect(DATABASE, timeout=30)) as connection, connection:
        return connection.execute(statement, values).fetchall()


class Digest(SlotProcessor):
    name = "digest"
    cycle = CYCLE
    every = CYCLE / 24

    def fetch(self, slot):
        return (user for user in sql("SELECT id, email FROM users") if slot.owns(user[0]))

    def key(self, user):
        return user[0]

    def process(self, user, slot):
        sql("INSERT INTO outbox VALUES (?, ?)", user[0], slot.cycle_number)


class LowerCaseEmails(SlotProcessor):
    name = "lower-case-emails"
    cycle = CYCLE
    every = CYCLE / 12
    run_once = True

    def fetch(self, slot):
        # Rows from id 201 on are written in lower case already. The bounds stay fixed for the whole pass.
        return sql("SELECT id FROM users WHERE id >= ? AND id < ?", *slot.range(1, USERS + 1))

    def process(self, row, slot):
        sql("UPDATE users SET email = lower(email) WHERE id = ?", row[0])

    def on_complete(self, slot):
        sql("INSERT INTO migrations VALUES (?, ?)", self.name, slot.processed)


app.register_task(Digest())
app.register_task(LowerCaseEmails())

if __name__ == "__main__":
    sql("PRAGMA journal_mode = WAL")
    sql("CREATE TABLE users (id INTEGER PRIMARY KEY, email TEXT)")
    sql("CREATE TABLE outbox (user_id INTEGER, cycle INTEGER)")
    sql("CREATE TABLE migrations (name TEXT, rows INTEGER)")
    for number in range(USERS):
        sql("INSERT INTO users (email) VALUES (?)", f"User{number}@Example.com")
