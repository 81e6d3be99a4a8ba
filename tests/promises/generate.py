"""From a seed to a scenario. Each kind puts a different promise under strain, and all are checked on each."""

import random
from dataclasses import replace

from .features import with_features
from .scenario import (
    ROUND_ROBIN,
    STRICT,
    WEIGHTED,
    Code,
    Key,
    Limit,
    Rate,
    Retry,
    Scenario,
    Send,
    Stream,
    Task,
    Terms,
    Wait,
)

QUEUES = ("celery", "mail", "bulk")
DEAREST = 5


class Dice(random.Random):
    def one_of(self, *choices):
        return self.choice(choices)

    def chance(self, odds):
        return self.random() < odds

    def rate(self, per_second, least=1, algorithms=("sliding", "sliding", "fixed", "smooth")):
        """About that many a second, with room for a cost of ``least``."""
        period, algorithm = self.one_of(200, 500, 1000, 1000, 2000), self.choice(algorithms)
        limit = min(max(round(per_second * self.uniform(0.5, 1.5) * period / 1000), least), 60)
        windows = ((limit, period), (limit * 2, period * 3))[: 1 + self.chance(0.15)]
        return Rate(windows, algorithm, self.one_of(1, 1, 3) if algorithm == "smooth" else 1)

    def terms(self, odds, weight=1, scale=1):
        cap = self.randint(1, 4) * scale if self.chance(odds) else None
        return Terms(weight, cap, self.rate(10 * scale, algorithms=["sliding"]) if self.chance(odds) else None)

    def limit(self):
        by = self.one_of(None, None, "user", "user", "tenant")
        if self.chance(0.45):
            return Limit(cap=self.randint(1, 2) if by else self.randint(1, 8), by=by)
        priced = self.chance(0.5)
        return Limit(self.rate((6 if by else 25) * (1 + priced), 2 * DEAREST if priced else 1), by=by, priced=priced)

    def task(self, limits):
        names = self.sample(sorted(limits), self.randint(0, min(3, len(limits))))
        return Task(tuple(names), self.one_of(10, 25) if self.chance(0.1) else None)


def _sends(dice, code, tenants, queues, count):
    """Batches, each of one tenant and one task."""
    users, actions = dice.one_of(2, 5, 20), []
    lengths = dice.one_of((10, 50, 300), (0, 2, 20), (100,), (50, 200, 1000))
    while count > 0:
        size = min(dice.one_of(1, 5, 20, 40), count)
        batch = Send(dice.choice(tenants), dice.choice(list(code.tasks)), 0, dice.choice(queues))
        batch = replace(batch, priority=dice.one_of(*[5] * 6, 0, 9), countdown=dice.one_of(*[0] * 8, 300, 2500))
        sends = [
            replace(
                batch, takes=dice.choice(lengths), user=dice.randrange(users), cost=dice.one_of(0, 1, 1, 2, DEAREST)
            )
            for _ in range(size)
        ]
        actions.append((dice.one_of(0, dice.randrange(3000)), "send", sends))
        count -= size
    return actions


def limits(dice, count=160):
    """Random tiers, limits, queues and workers, left alone."""
    queues, named = QUEUES[: dice.one_of(1, 1, 2, 3)], {f"limit{n}": dice.limit() for n in range(dice.randint(1, 4))}
    code = Code(
        tiers={
            name: dice.terms(0.3, dice.one_of(1, 2, 5, 20)) for name in ("free", "pro", "big")[: dice.randint(1, 3)]
        },
        tasks={f"task{n}": dice.task(named) for n in range(dice.randint(1, 3))},
        limits=named,
        queues={name: dice.terms(0.15, scale=3) for name in queues},
        scheduling=dice.one_of(WEIGHTED, WEIGHTED, WEIGHTED, ROUND_ROBIN, STRICT),
    )
    # One name has a key's own separators in it.
    tenants = [f"{dice.choice(list(code.tiers))}-{n or ':|{x}'}" for n in range(dice.one_of(2, 4, 8))]
    if all(limit.by != "tenant" for limit in named.values()) and dice.chance(0.3):
        tenants.append(None)
    served = [dice.sample(queues, dice.randint(1, len(queues))) for _ in range(dice.randint(1, 3))]
    served[0] += [queue for queue in queues if not any(queue in each for each in served)]
    workers = [(each, dice.one_of(1, 2, 4, 8, 16)) for each in served]
    return Scenario(code, workers, _sends(dice, code, tenants, queues, count))


def crowd(dice):
    """Many tenants and users on one task, which needs a shared rate, a shared cap and a cap of each user's."""
    cap = dice.randint(3, 8)
    named = {
        "rate": Limit(
            Rate(((dice.randint(12, 20) * cap, 1000),), dice.one_of("sliding", "fixed", "smooth")), priced=True
        ),
        "cap": Limit(cap=cap),
        "user": Limit(cap=1, by="user"),
    }
    code = Code({"free": Terms()}, {"task": Task(tuple(dice.sample(sorted(named), 3)))}, named)
    tenants, users = dice.randint(4, 20), dice.randint(2 * cap, 40)
    sends = [
        Send(
            f"free-{n % tenants}",
            "task",
            dice.one_of(10, 50, 300),
            user=dice.randrange(users),
            cost=dice.one_of(1, 2, 5),
        )
        for n in range(240)
    ]
    return Scenario(code, [(["celery"], cap + 4)], [(0, "send", sends)])


def swarm(dice):
    """So many tenants with tiny tasks that a turn covers several."""
    named = {"limit": dice.limit()}
    code = Code({"free": dice.terms(0.4, scale=2), "pro": Terms(5)}, {"task": dice.task(named)}, named)
    code.queues["celery"] = dice.terms(0.3, scale=6)
    tenants = [f"{dice.one_of('free', 'pro')}-{number}" for number in range(dice.randint(20, 32))]
    sends = [Send(tenant, "task", dice.one_of(0, 0, 0, 1), user=dice.randrange(2)) for tenant in tenants * 8]
    return Scenario(code, [(["celery"], dice.one_of(8, 16))] * dice.randint(1, 2), [(0, "send", sends)])


def _next_version(dice, code):
    def changed(limit):
        # The tasks of a scenario may have no tenant.
        regrouped = replace(limit, by=None if limit.by else "user")
        return dice.one_of(limit, regrouped, _resized(dice, limit))

    return replace(
        code,
        tiers={name: dice.one_of(tier, dice.terms(0.3, dice.one_of(1, 5))) for name, tier in code.tiers.items()},
        limits={name: changed(limit) for name, limit in code.limits.items()},
        tasks={name: dice.one_of(task, task, dice.task(code.limits)) for name, task in code.tasks.items()},
    )


def _resized(dice, limit):
    if limit.cap:
        return replace(limit, cap=dice.randint(1, 2 * limit.cap))
    factor = dice.one_of(0.5, 2)
    least = DEAREST if limit.priced else 1
    windows = tuple((min(max(round(most * factor), least), 120), period) for most, period in limit.rate.windows)
    return replace(limit, rate=replace(limit.rate, windows=windows))


def _steering(dice, scenario, at):
    code, send = scenario.code, dice.choice([send for send in scenario.sends if send.tenant] or scenario.sends)
    scope = dice.one_of("queue", "task", *["tenant"] * 2 * bool(send.tenant))
    name, later = getattr(send, scope), at + dice.randrange(1, 3000)
    choices = [
        [(at, "pause", scope, name), (later, "resume", scope, name)],
        [(at, "cancel", dice.randrange(100)) for _ in range(3)],
        [(at, "clear", scope, name)] if dice.chance(0.4) else [],
    ]
    if send.tenant:
        field = dice.one_of("weight", "cap", "rate")
        value = getattr(dice.terms(0.7, dice.one_of(1, 50)), field)
        choices.append([(at, "override", send.tenant, field, value, later - at)])
        tier = dice.choice(list(code.tiers))
        choices.append([(at, "set_tier", send.tenant, tier), (later, "set_tier", send.tenant, None)])
    for name in code.tasks[send.task].limits[:1]:
        limit = _resized(dice, code.limits[name])
        group = send.user if limit.by == "user" and dice.chance(0.5) else None
        choices.append(
            [(at, "set_limit", name, limit.cap or limit.rate, group), (later, "set_limit", name, None, group)]
        )
    return dice.choice(choices)


def _unruly(dice, code, send):
    wait = Wait(dice.one_of(0, 100, 700), dice.one_of(None, *code.tasks[send.task].limits))
    if dice.chance(0.03):
        return replace(send, expires=send.countdown + dice.randrange(1, 2000))
    if dice.chance(0.08):
        return replace(send, endings=dice.one_of(("fail",), ("return",), ("reject",), ("die",), (wait,), (wait,) * 5))
    return send


def steered(dice):
    """Operators at work, and tasks that fail, wait, expire or put themselves back."""
    scenario = limits(dice, 130)
    for _, _, sends in scenario.actions:
        sends[:] = [_unruly(dice, scenario.code, send) for send in sends]
    for _ in range(dice.randint(3, 9)):
        scenario.actions += _steering(
            dice, scenario, dice.randrange(3001, 5000) if dice.chance(0.3) else dice.randrange(1, 3000)
        )
    for name in ("count", "lose_reply") * 3:
        scenario.actions.append((dice.randrange(5000), name))
    return scenario


def deployed(dice):
    """All that, while workers come, go, die and get new code."""
    scenario = replace(steered(dice), lease=8000)
    for _ in range(dice.randint(1, 2)):
        scenario.actions.append((dice.randrange(4000), dice.one_of("kill", "freeze", "restart"), dice.randrange(3)))
    if dice.chance(0.7):
        # Operators' names would otherwise depend on which version is in force.
        scenario.actions = [action for action in scenario.actions if action[1] != "set_limit"]
        delays = dice.one_of(0, 500, 3000), dice.one_of(0, 1000)
        scenario.actions.append((dice.randrange(3000), "deploy", _next_version(dice, scenario.code), *delays))
    if dice.chance(0.2):
        stray = Code({}, dict.fromkeys(scenario.code.tasks, Task()))
        scenario.actions.append((dice.randrange(2000), "join", ["scratch"], 2, stray))
    return scenario


def shares(dice):
    """Tenants that compete for one thing, and size and time their tasks in different ways."""
    scarce, slots, base = dice.one_of("slots", "queues", "cap", "rate"), dice.randint(2, 6), dice.one_of(20, 500)
    tiers = {f"w{weight}": Terms(weight) for weight in (1, 2, 3, 5)}
    rate = Rate(((40, 1000),), dice.one_of("sliding", "fixed", "smooth"))
    shared = {"cap": Limit(cap=slots), "rate": Limit(rate, priced=True)}
    named = {"own": Limit(cap=100, by="user")} | ({"shared": shared[scarce]} if scarce in shared else {})
    horizon, measure = (12_000, "cost") if scarce == "rate" else (300 * base // slots, "time")
    # The last tenant may come late, to find the others neither in credit nor in debt.
    since, actions, backlogged, queues = dice.one_of(0, horizon // 4), [], [], []
    chosen = dice.sample(sorted(tiers), dice.randint(2, 4))
    for number, tier in enumerate(chosen):
        tenant, at = f"{tier}-{number}", since * (tier == chosen[-1])
        takes = 1 if scarce == "rate" else base * (dice.one_of(1, 2, 4) if number else 1) + dice.randrange(7)
        queues.append(tier if scarce == "queues" else "celery")
        send = Send(tenant, "task", takes, queues[-1], cost=dice.one_of(1, 2, 4))
        if number and dice.chance(0.5):
            batches = replace(send, takes=takes * dice.one_of(2, 6)), dice.one_of(1, slots), dice.one_of(1, base)
            actions.append((at, "stream", Stream(*batches)))
        else:
            backlogged.append(tenant)
            users = range(dice.one_of(1, 1, 3))
            actions += [(at, "stream", Stream(replace(send, user=user), 2 * slots // len(users) + 3)) for user in users]
    pool = slots + 4 * (scarce == "cap")
    workers = [(sorted(set(queues)), size) for size in dice.one_of([pool], [pool // 2, pool - pool // 2])]
    code = Code(tiers, {"task": Task(tuple(named))}, named)
    return Scenario(code, workers, actions, horizon=horizon, measure=measure, backlogged=tuple(backlogged), since=since)


def starving(dice):
    """Others keep each of a task's gates busy, and never leave them all open at once."""
    named, tasks, actions, scale = {}, {}, [], dice.one_of(1, 1, 20)
    for number in range(dice.randint(1, 3)):
        name, takes = f"limit{number}", dice.randrange(300, 900) * scale
        rate = Rate(((dice.randint(2, 4), takes),), dice.one_of("sliding", "fixed", "smooth"))
        named[name] = dice.one_of(Limit(cap=dice.randint(1, 2)), Limit(rate, priced=True))
        tasks[f"rival{number}"] = Task((name,))
        # The last may be the unlucky tenant's own other work.
        tenant = "free-unlucky0" if number == 2 and dice.chance(0.5) else f"{dice.one_of('free', 'pro')}-{number}"
        send = Send(tenant, f"rival{number}", takes, dice.one_of("celery", "celery", "mail"))
        actions.append((dice.randrange(300) * scale, "stream", Stream(send, 8)))
    cost = min((limit.rate.windows[0][0] for limit in named.values() if limit.rate), default=1)
    tiers = {"free": Terms(cap=dice.one_of(None, None, 2)), "pro": Terms(5)}
    code = Code(tiers, {**tasks, "needy": Task(tuple(named))}, named, {"celery": Terms(cap=dice.one_of(None, None, 3))})
    for number in range(dice.one_of(1, 1, 3)):
        send = Send(f"free-unlucky{number}", "needy", 100 * scale, cost=cost)
        actions.append((dice.randrange(1000, 3000) * scale, "send", [send]))
    workers = dice.one_of([(["celery", "mail"], 24)], [(["celery"], dice.one_of(2, 12)), (["mail"], 12)])
    return Scenario(code, workers, actions, horizon=15_000 * scale, unlucky="needy")


def pressing(dice):
    """Tasks that need several busy caps never stop coming, so each cap is asked to keep room all the time."""
    named = {f"limit{number}": Limit(cap=1) for number in range(dice.randint(2, 3))}
    tasks = {name: Task((name,)) for name in named} | {"needy": Task(tuple(named))}
    sends = [Send(f"free-{name}", name, dice.randrange(400, 900)) for name in named]
    sends += [Send(f"free-{number}", "needy", 20) for number in range(dice.randint(1, 3))]
    actions = [(dice.randrange(300), "stream", Stream(send, 3)) for send in sends]
    return Scenario(Code({"free": Terms()}, tasks, named), [(["celery"], 8)], actions, horizon=50_000, measure="time")


def flood(dice, size=300, brings=None):
    """One tenant brings a great many of something, all at one moment, beside a bystander."""
    brings = brings or dice.one_of("windows", "countdowns", "expiries", "refiling", "spinners", "failures")
    tiers, at = {"noisy": Terms(), "quiet": Terms(cap=dice.one_of(1, 1, None))}, 1000 * (size // 300)
    named = {"own": Limit(Rate(((1, at),), "fixed"), by="user")}
    code = Code(tiers, {"noise": Task(("own",) * (brings in ("windows", "expiries"))), "work": Task()}, named)
    sends, actions = [Send("noisy-1", "noise", 10, user=user) for user in range(size)], []
    if brings == "windows":
        actions.append((0, "send", [replace(send, takes=1) for send in sends] + sends))
    elif brings == "countdowns":
        actions.append((0, "send", [replace(send, countdown=at) for send in sends]))
    elif brings == "expiries":
        actions.append((0, "send", [replace(send, user=send.user % 3, expires=at - 1) for send in sends]))
    elif brings == "refiling":
        newer = replace(code, tasks={**code.tasks, "noise": Task(("own",))})
        actions += [(at - 50, "send", [replace(send, user=0) for send in sends]), (at, "deploy", newer, 0, 0)]
    else:
        endings = ("fail",) if brings == "failures" else (dice.one_of("reject", Wait(0)),) * 20
        actions.append((at, "send", [replace(send, takes=1, endings=endings) for send in sends]))
    horizon = at + 200 + size // 3
    actions += [(at - 100, "stream", Stream(Send("quiet-1", "work", 10), 10)), (horizon, "clear", "tenant", "noisy-1")]
    actions.append((horizon + 100, "clear", "tenant", "noisy-1"))
    return Scenario(code, [(["celery"], dice.randint(2, 4))], actions, horizon=horizon, bystander="quiet-1")


def keyed(dice):
    """Unique, debounced and ordered tasks, which retry, beside operators at work."""
    return with_features(dice, steered(dice), keys=0.9)


def corrected(dice):
    """Estimates that are wrong, under limits that bind."""
    scenario = dice.one_of(limits, steered)(dice)
    scenario.code.limits["tokens"] = Limit(dice.rate(30, 2 * DEAREST), by=dice.one_of(None, None, "user"), priced=True)
    for name, task in scenario.code.tasks.items():
        scenario.code.tasks[name] = replace(task, limits=(*task.limits, "tokens"))
    return with_features(dice, scenario, costs=1)


def refunded(dice):
    """A few tenants wait at one budget with long windows, so that each refund must let a task start."""
    rate = Rate(((dice.randint(3, 6) * DEAREST, 3000),), dice.one_of("sliding", "fixed", "smooth"))
    code = Code({"free": Terms()}, {"task": Task(("tokens",))}, {"tokens": Limit(rate, priced=True)})
    true_costs, tenants = dice.one_of((0, 2), (1, 2, 3), (0, 1, 2, 2, 15)), dice.randint(1, 3)
    sends = [
        Send(f"free-{n % tenants}", "task", dice.one_of(20, 300, 900), cost=DEAREST, true_cost=dice.choice(true_costs))
        for n in range(60)
    ]
    return Scenario(code, [(["celery"], 8)] * dice.randint(1, 2), [(0, "send", sends)])


def hogged(dice):
    """Long tasks that may be preempted fill the pool, and then other tenants come, some of them to a shut gate."""
    named = {"limit": dice.limit(), "single": Limit(cap=1)}
    tasks = {"long": Task(preemptible=True), "firm": Task(), "gated": Task(("limit",)), "single": Task(("single",))}
    tiers = {"free": Terms(), "pro": Terms(dice.one_of(1, 5))}
    code = Code(tiers, tasks, named, scheduling=dice.one_of(WEIGHTED, WEIGHTED, ROUND_ROBIN, STRICT))
    queues, slots = QUEUES[: dice.one_of(1, 1, 2)], dice.randint(2, 4)
    hog = Send(f"{dice.choice(list(tiers))}-hog", "long", 15_000, stops_after=dice.one_of(0, 100, 1500))
    actions = [(0, "send", [replace(hog, task="single", takes=6000), *[hog] * 2 * slots])]
    actions.append((dice.randrange(1, 2000), "send", [Send("free-held", "single", 50)]))
    for number in range(dice.randint(2, 5)):
        tenant, at = f"{dice.choice(list(tiers))}-{number}", dice.randrange(1, 12_000)
        send = Send(tenant, dice.choice(list(tasks)), dice.one_of(50, 500, 4000), dice.choice(queues), cost=DEAREST)
        actions.append((at, "send", [replace(send, countdown=dice.one_of(0, 0, 1500))] * dice.one_of(1, 2, 4)))
        if dice.chance(0.4):
            actions += [(at - 1, "pause", "tenant", tenant), (at + 2500, "resume", "tenant", tenant)]
    return Scenario(code, [(queues, slots)] * dice.randint(1, 2), actions)


def mixed(dice):
    """Keys, true costs and preemption together, through deploys and deaths."""
    return with_features(dice, deployed(dice), keys=0.6, costs=0.5, preemptible=0.6)


def _brisk_send(dice, send):
    """Now and then one of the short tasks is long."""
    send = replace(
        send, takes=dice.one_of(60, 200) if dice.chance(0.02) else dice.randint(0, 3), user=dice.randrange(20)
    )
    endings = dice.one_of(("fail",), ("reject",), (Retry(0),), (Retry(20),), (Wait(20),), ("die",))
    return replace(send, endings=endings) if dice.chance(0.03) else send


def brisk(dice):
    """Floods of short tasks, which workers claim ahead, under limits that bind only at times."""

    def rate():
        return Rate(((dice.one_of(40, 100), dice.one_of(50, 200)),))

    named = {"rate": Limit(rate()), "cap": Limit(cap=dice.one_of(16, 64)), "user": Limit(cap=8, by="user")}
    tiers = {"free": Terms(1, dice.one_of(None, 32), dice.one_of(None, None, rate())), "pro": Terms(5)}
    tasks = {
        f"task{n}": Task(tuple(dice.sample(sorted(named), dice.one_of(0, 0, 1, 2))), key=key)
        for n, key in enumerate([None, dice.one_of(None, Key("ordered", "user"))])
    }
    code = Code(tiers, tasks, named, scheduling=dice.one_of(WEIGHTED, WEIGHTED, ROUND_ROBIN, STRICT))
    queues, actions = QUEUES[: dice.one_of(1, 1, 2)], []
    for number in range(8):
        send = Send(f"{dice.choice(list(tiers))}-{number % 2}", dice.choice(list(tasks)), 0, dice.choice(queues))
        actions.append((dice.one_of(0, dice.randrange(200)), "send", [_brisk_send(dice, send) for _ in range(50)]))
    workers = [(queues, dice.one_of(1, 2, 4)) for _ in range(dice.randint(1, 2))]
    scenario = Scenario(code, workers, actions, lease=8000, claims_ahead=True)
    for _ in range(dice.randint(2, 6)):
        actions += _steering(dice, scenario, dice.randrange(20, 300))
    actions += [(dice.randrange(20, 300), "cancel_claimed") for _ in range(4)]
    for name, *details in [("count",), ("lose_reply",), (dice.one_of("kill", "freeze", "restart"), 0)] * 2:
        actions += [(dice.randrange(20, 400), name, *details)] * dice.chance(0.6)
    return scenario


def brisk_shares(dice):
    """Tenants compete for slots. The tasks of some are claimed ahead, and those of others may be too long for that."""
    tiers, slots = {f"w{weight}": Terms(weight) for weight in (1, 2, 5)}, dice.one_of(1, 2, 4)
    tenants = tuple(f"{dice.choice(list(tiers))}-{number}" for number in range(dice.randint(2, 4)))
    queues = {tenant: tenant if is_own else "celery" for is_own in [dice.chance(0.2)] for tenant in tenants}
    sends = [Send(tenant, "task", dice.one_of(1, 2, 4, 4, 12), queues[tenant]) for tenant in tenants]
    actions, workers = [(0, "stream", Stream(send, 80)) for send in sends], [(sorted(set(queues.values())), slots)]
    code = Code(tiers, {"task": Task()})
    return Scenario(
        code, workers, actions, horizon=4000 // slots, measure="time", backlogged=tenants, claims_ahead=True
    )


KINDS = (
    *(limits, steered, deployed, shares, crowd, swarm, steered, deployed, starving, flood),
    *(limits, steered, deployed, shares, crowd, limits, pressing, deployed, starving, flood),
    *(keyed, mixed, corrected, hogged, mixed, keyed, mixed, corrected, hogged, refunded),
    *(brisk, brisk_shares, brisk),
)


def scenario_of(seed):
    kind = KINDS[seed % len(KINDS)]
    return replace(kind(Dice(seed)), kind=kind.__name__)
