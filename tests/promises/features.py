"""Giving a scenario's tasks keys, true costs and preemption."""

from dataclasses import replace

from .scenario import Key, Retry


def _key(dice):
    by, quiet = dice.one_of("tenant", "user", "user"), dice.one_of(20, 200)
    return dice.one_of(
        Key("unique", by, dice.one_of("start", "end"), dice.one_of("first", "last")),
        Key("debounce", by, keep="last", quiet=quiet, max_wait=quiet * dice.one_of(1, 3, 10)),
        Key("ordered", by, name=dice.one_of(None, "shared"), on_failure=dice.one_of("continue", "hold")),
    )


def _keyed(dice, send):
    send = replace(
        send,
        user=send.user % 3,
        priority=dice.one_of(*[send.priority] * 4, 0),
        linked=dice.chance(0.05),
        repair=(dice.one_of("replay", "discard"), dice.one_of(20, 500)),
    )
    if dice.chance(0.1):
        send = replace(send, expires=send.countdown + dice.randrange(1, 1000))
    if dice.chance(0.2):
        retry = Retry(dice.one_of(0, 50, 400))
        send = replace(
            send, endings=(*dice.one_of((retry,), (retry, retry), (retry, "fail"), ("fail",)), *send.endings)
        )
    return send


def _spread(dice, at, sends):
    """In small batches, so that they find their key in each of its states."""
    while sends:
        size = dice.one_of(1, 1, 2, 8)
        yield at, "send", sends[:size]
        at, sends = at + dice.one_of(0, 10, 60, 250), sends[size:]


def with_features(dice, scenario, keys=0, costs=0, preemptible=0):
    """Each figure is the odds that a task has that feature, in every version of the code."""
    codes = [scenario.code, *(details[0] for _, name, *details in scenario.actions if name == "deploy")]
    biases, ordered_by = {}, dice.one_of("tenant", "user")
    for name in scenario.code.tasks:
        key = _key(dice) if dice.chance(keys) else None
        features = {"key": replace(key, by=ordered_by) if key and key.name else key}
        features["preemptible"] = dice.chance(preemptible)
        biases[name] = dice.chance(costs) and dice.one_of((0.3,), (3,), (0, 0.3, 1, 3), (0.3, 0.3, 1, 12))
        for code in codes:
            code.tasks[name] = replace(code.tasks[name], **features)

    def changed(send):
        task = scenario.code.tasks[send.task]
        if biases[send.task] and dice.chance(0.9):
            send = replace(send, true_cost=round(max(send.cost, 1) * dice.choice(biases[send.task])))
        if task.preemptible:
            send = replace(send, takes=send.takes * dice.one_of(1, 1, 4), stops_after=dice.one_of(0, 20, 300))
        return _keyed(dice, send) if task.key else send

    actions = []
    for at, name, *details in scenario.actions:
        if name != "send":
            actions.append((at, name, *details))
        elif scenario.code.tasks[details[0][0].task].key:
            actions += _spread(dice, at, [changed(send) for send in details[0]])
        else:
            actions.append((at, name, [changed(send) for send in details[0]]))
    return replace(scenario, actions=actions, preempt_after=dice.one_of(50, 200))
