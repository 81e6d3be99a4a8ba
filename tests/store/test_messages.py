"""What an envelope leaves out comes back."""

import datetime

import pytest
from celery import Celery
from kombu import serialization

from celery_tenancy.store.messages import Envelope

ID = "0e6f1a52-8d0b-4d3b-9b53-5f0f6f3f8a11"


def envelope(serializer="json", properties=None, headers=None, **options):
    message = Celery(set_as_current=False).amqp.as_task_v2(ID, "task", (1, "é"), reply_to="me", **options)
    content = serialization.dumps(message.body, serializer)
    return Envelope({**message.headers, **(headers or {})}, {**message.properties, **(properties or {})}, *content)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"serializer": "pickle"},
        {
            "root_id": "root",
            "parent_id": "parent",
            "retries": 2,
            "countdown": 5,
            "time_limit": 3,
            "ignore_result": True,
        },
        {"chain": [{"task": "next"}], "kwargs": {"a": 1}, "group_id": "group", "group_index": 0},
        {"stamped_headers": ["stamp"], "stamp": ["a"], "properties": {"correlation_id": "other", "priority": 3}},
        {"headers": {"root_id": None, "lang": None, "none": None, "day": datetime.date(2030, 1, 2), "bad": "\udc80"}},
    ],
)
def test_an_envelope_comes_back_as_it_was(options):
    sent = envelope(**options)
    assert Envelope.unpack(sent.pack()) == sent


def test_a_usual_envelope_says_nothing_twice():
    packed = envelope().pack()
    assert packed.count(ID.encode()) == 1
    assert not [word for word in (b"json", b"utf-8", b"callbacks", b"timelimit") if word in packed]


def test_envelopes_share_nothing_that_can_be_changed():
    first = Envelope.unpack(envelope().pack())
    first.headers["stamps"]["changed"] = first.headers["timelimit"][0] = 1
    assert Envelope.unpack(envelope().pack()).headers["stamps"] == {}
    assert Envelope.unpack(envelope().pack()).headers["timelimit"] == [None, None]
