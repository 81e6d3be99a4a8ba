"""Faults in the short ways: claiming ahead, following an earlier send, and storing a first result."""

from tests.mutants.mutant import Mutant

HARMED = "test_a_task_that_could_be_harmed_waits_in_redis"
POOL = "test_long_tasks_that_pass_for_short_do_not_take_the_pool"
GO_BACK = "test_those_that_cannot_start_go_back_as_they_were"

MUTANTS = [
    Mutant(
        "ahead: nothing is claimed", {"if pace > 2 else 0": "if False else 0"}, "test_many_short_tasks_share_a_call"
    ),
    Mutant("ahead: a task with one delivery is claimed", {"return job.deliveries > 1": "return true"}, HARMED),
    Mutant("ahead: a day's quota is spent", {"name == 'month' or period > MINUTE": "false"}, HARMED),
    Mutant("ahead: a cap is filled", {"math.floor(gate.cap / 4) - gate.running": "gate.cap - gate.running"}, HARMED),
    Mutant(
        "ahead: pause_on_error is outrun",
        {"and not (queue.limits and queue.limits.pause_on_error)": ""},
        "test_a_queue_that_pauses_on_an_error_has_none_ahead",
    ),
    Mutant(
        "ahead: a rate has no slack for a late start",
        {"1 / 4, delay = LATEST": "1 / 4, delay = 0"},
        "test_a_late_start_does_not_break_a_rate",
    ),
    Mutant(
        "ahead: an unstarted task counts as redelivered",
        {"outcomes.Unstarted = put_back": "function outcomes.Unstarted(...) outcomes.Returned(...) end"},
        GO_BACK,
    ),
    Mutant("ahead: RetryAfter holds none back", {"type(outcome) is Postponed": "False"}, GO_BACK),
    Mutant(
        "ahead: the solo pool keeps them behind a long task",
        {"self.ahead.give_back() for source in self.sources:": "for source in self.sources:"},
        "test_a_long_task_in_a_flood_holds_up_no_other[solo]",
        stalls=True,
    ),
    Mutant(
        "ahead: a thread pool keeps them behind a long task",
        {"if private.cancel_unstarted(job):": "if False:"},
        "test_a_long_task_in_a_flood_holds_up_no_other[threads]",
        stalls=True,
    ),
    Mutant("ahead: one tenant may fill the pool", {"running.count(early.tenant) < early.width": "True"}, POOL),
    Mutant(
        "ahead: a tiny task counts for nothing in advance",
        {"LEAST_ADVANCE = 5": "LEAST_ADVANCE = 0"},
        "test_a_tenant_of_tiny_tasks_that_is_just_behind_does_not_get_every_free_slot",
    ),
    Mutant(
        "ahead: one tenant may fill a thread pool from its queue",
        {"range(early.width - running.count(early.tenant))": "range(1000)"},
        "test_a_newcomers_long_tasks_leave_a_flood_some_slots[threads]",
        stalls=True,
    ),
    Mutant(
        "ahead: a clear misses them", {"if how == 'cancel' then clear_ahead(lane) end": ""}, "test_a_clear_reaches_them"
    ),
    Mutant(
        "ahead: a charge is kept", {"-count * gate.cost, at": "0, at"}, "test_those_that_go_back_get_their_charge_back"
    ),
    Mutant("ahead: a pause misses them", {'"changed": self._on_change': '"changed": list'}, GO_BACK),
    Mutant(
        "ahead: a task is received twice",
        {"and self.may_queue()": ""},
        "test_a_task_that_went_back_is_received_once",
    ),
    Mutant(
        "ahead: waiting is charged",
        {"max(account.running - (account.ahead or 0), 0)": "account.running"},
        "test_waiting_in_the_worker_is_not_charged_as_worker_time",
    ),
    Mutant(
        "ahead: nothing is charged",
        {"if line.size > 0 then charge(line, account, milliseconds) end": ""},
        "test_waiting_in_the_worker_is_not_charged_as_worker_time",
    ),
    Mutant(
        "ahead: a long task pays only at its end",
        {"now - job.started > NOT_SHORT": "false"},
        "test_a_task_that_turns_out_long_pays_as_it_goes",
    ),
    Mutant(
        "ahead: those on their way overtake",
        {"if self._has_given_back:": "if False:"},
        "test_those_on_their_way_do_not_overtake_those_that_go_back",
    ),
    Mutant(
        "ahead: a claim overtakes those that Redis has yet to get back",
        {"return any(type(settlement.outcome) is Unstarted": "return any(False"},
        (
            "test_none_is_overtaken_while_they_go_back_in_several_calls",
            "test_those_that_cannot_start_keep_their_places",
        ),
    ),
    Mutant(
        "ahead: a wait for Redis counts as slowness",
        {"self._waited += now - max(self._asked_at, self._ended_at)": ""},
        "test_many_share_a_call_far_from_redis_too",
    ),
    Mutant(
        "broker ahead: nothing is admitted",
        {
            "self._pick(free, self._dispatcher.room_ahead(self))": "self._pick(free, 0)",
            "FEWEST_AHEAD = 8": "FEWEST_AHEAD = 99",
        },
        "test_many_share_a_call",
    ),
    Mutant(
        "broker ahead: any task is admitted",
        {"elseif has_waiter or not admit_ahead(queue, lane, job, gates) then": "elseif admission.admit(gates, 1) then"},
        "test_one_that_could_be_harmed_waits_for_a_slot",
    ),
    Mutant(
        "broker ahead: one that waits for a slot is overtaken",
        {"has_waiter = true": ""},
        "test_one_that_could_be_harmed_waits_for_a_slot",
    ),
    Mutant(
        "broker ahead: a clear is forgotten",
        {"if lane.kind == 'broker' then require('lib.endings').cancel_message(number, 'revoked') end": ""},
        "test_a_clear_reaches_them_for_good",
    ),
    Mutant(
        "broker ahead: a flood keeps the Redis backlog out",
        {"if self.active and not has_rival else 0": "if self.active else 0"},
        "test_a_flood_leaves_room_for_what_waits_in_redis",
    ),
    Mutant(
        "broker ahead: the prefetch sets the shares",
        {"if queue or name in awaited]": "if queue]"},
        "test_a_small_prefetch_does_not_even_out_the_weights",
    ),
    Mutant(
        "solo: a message lies unread behind a task",
        {"channel.qos.append(message, message.delivery_tag)": ""},
        "test_a_message_that_comes_meanwhile_would_outlive_a_death_and_runs_once",
        stalls=True,
    ),
    Mutant(
        "get: the members are read after each message",
        {"if result.on_ready.ready or time.monotonic() >= ask_at:": "if True:"},
        "test_the_members_are_not_read_again_after_each_message",
    ),
    Mutant(
        "get: a member's failure goes unheard",
        {'if meta["status"] in states.PROPAGATE_STATES:': "if False:"},
        "test_a_members_error_is_raised_as_soon_as_it_is_heard[False]",
        stalls=True,
    ),
    Mutant(
        "get: the members are not read at the end",
        {"if result.on_ready.ready or time.monotonic()": "if time.monotonic()"},
        "test_a_members_error_is_raised_as_soon_as_it_is_heard[True]",
    ),
    Mutant(
        "precedent: other options follow it", {"and precedent.shape == shape": ""}, "test_it_makes_the_same_message"
    ),
    Mutant(
        "precedent: new routes are ignored",
        {"makers = amqp.router, ": "makers = "},
        "test_what_changes_in_between_is_heeded",
    ),
    Mutant(
        "precedent: receivers hear nothing",
        {"or has_listeners() or app.current_worker_task": "or app.current_worker_task"},
        "test_what_changes_in_between_is_heeded",
    ),
    Mutant(
        "precedent: the guards are skipped",
        {"= ( send.job, True,": "= ( None, True,"},
        "test_it_is_checked_and_guarded",
    ),
    Mutant(
        "results: a success is overwritten",
        {"""self._backend.decode(earlier)["status"] == states.SUCCESS""": "False"},
        "test_an_earlier_state_is_replaced_unless_it_is_a_success",
    ),
    Mutant(
        "results: a first one never expires",
        {"expires > 0 and { 'EX', expires } or {}": "{}"},
        "test_it_takes_one_call_and_is_announced_and_expires",
    ),
]
