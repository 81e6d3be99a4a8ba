"""Faults in the Lua."""

from tests.mutants.mutant import Chaos, Mutant

LIMITS = [
    Mutant(
        "lua: every RateLimit and ConcurrencyLimit is ignored",
        {"if task.limits and lane.shape == task.shape then": "if false then"},
        Chaos("over a rate"),
    ),
    Mutant(
        "lua: every rate admits 15% too many",
        {"if cost > limit then return": "limit = limit * 1.15\nif cost > limit then return"},
        Chaos("over a rate"),
    ),
    Mutant(
        "lua: every cap admits one too many",
        {"if gate.running + count > gate.cap then": "if gate.running + count > gate.cap + 1 then"},
        Chaos("over a cap"),
    ),
    Mutant(
        "lua: Celery's rate_limit lets 10/s run at 13",
        {"local spacing = (period + slack) / limit": "local spacing = period * 0.75 / limit"},
        "test_celerys_rate_limit_holds_across_workers_as_they_join[redis]",
    ),
    Mutant(
        "lua: a fixed window admits one too many",
        {"if used + cost > limit": "if used > limit"},
        "test_each_algorithm_agrees_with_a_plain_model[Fixed-0]",
    ),
    Mutant(
        "lua: only a rate's first window holds",
        {"for index = 1, #rate.windows do local limit": "for index = 1, 1 do local limit"},
        "test_each_algorithm_agrees_with_a_plain_model[Sliding-0]",
    ),
    Mutant(
        "lua: a task's cost is ignored",
        {"use.priced and job.extra.costs[use.priced] or use.cost": "1"},
        "test_several_windows_all_hold_and_a_costly_task_is_not_starved",
    ),
    Mutant(
        "lua: all groups share one budget",
        {"(group and redis.sha1hex(group):sub(1, 24) or '')": "''"},
        "test_groups_have_a_budget_each_and_the_signal_names_the_one_that_waits[redis]",
    ),
    Mutant(
        "lua: a shorter RetryAfter cuts a longer one short",
        {"math.max(state.hold or 0, till)": "till"},
        "test_retry_after_holds_the_group_everywhere_and_a_shorter_wait_does_not_cut_it[redis]",
    ),
    Mutant(
        "lua: a shorter RetryAfter without a limit lifts the tenant's other holds",
        {"math.max(tenant.hold_until, till)": "till"},
        "test_a_short_hold_on_one_task_does_not_lift_a_long_one_on_another",
    ),
    Mutant(
        "lua: an override never ends",
        {"if override.till > store.now then terms[field]": "if true then terms[field]"},
        "test_an_override_ends_by_itself",
    ),
    Mutant(
        "lua: max_backlog admits one too many",
        {"+ count > most": "+ count > most + 1"},
        "test_a_group_or_chord_is_accepted_or_refused_whole[redis]",
    ),
    Mutant(
        "lua: max_backlog does not count scheduled tasks",
        {"return tenant.waiting + tenant.scheduled +": "return tenant.waiting +"},
        "test_tasks_with_a_countdown_fill_the_backlog_too",
    ),
    Mutant(
        "lua: time runs backwards with Redis's clock",
        {
            "now = now < last and last or now,": "now = now,",
            "if now < last then records.write": "if false then records.write",
        },
        "test_a_wait_does_not_grow_when_redis_clock_steps_back",
    ),
]

FAIRNESS = [
    Mutant(
        "lua: queues are not weighted",
        {"fair.reweigh(group, share, weight,": "fair.reweigh(group, share, 1,"},
        "test_weights_share_the_workers",
    ),
    Mutant(
        "lua: tenants are not weighted",
        {"max(milliseconds / account.weight, TICK)": "max(milliseconds, TICK)"},
        "test_weights_share_the_workers[queues0]",
    ),
    Mutant(
        "lua: a tenant banks time while it is away",
        {"max(account.clock, line.clock - TICK),": "account.clock,"},
        (
            "test_a_tenant_alone_gets_every_slot_and_owes_nothing_for_it",
            "test_tenants_that_keep_coming_back_do_not_starve_one_with_a_backlog",
        ),
    ),
    Mutant(
        "lua: a shared limit is not divided by weight",
        {"math.max(1000 * milliseconds, 1000) / flow.weight": "math.max(1000 * milliseconds, 1000)"},
        "test_a_shared_limit_is_divided_by_cost_over_weight[sliding]",
    ),
    Mutant(
        "lua: no room is kept for a task that needs two busy limits",
        {"require('lib.starvation').lose_turn(lane, gates, wait)": ""},
        "test_a_task_that_needs_two_busy_limits_gets_its_turn",
    ),
    Mutant(
        "lua: strict priority serves the lightest first",
        {"(other > weight and 2": "(other < weight and 2"},
        "test_strict_priority_serves_the_heaviest_tier_first_and_rotates_within_it",
    ),
]

DELIVERY = [
    Mutant(
        "lua: a task that puts itself back always keeps its place",
        {"if times <= FREE_RETURNS or lane.kind == 'broker' then return false end": "if true then return true end"},
        "test_a_task_that_puts_itself_back_does_not_starve_its_tenants_others",
    ),
    Mutant(
        "lua: tasks that die beside a killer fail with it",
        {"and (was_alone or job.deliveries == 1) then": "then", "then job.extra.alone = true end": "then end"},
        "test_only_the_task_that_kills_its_worker_fails",
    ),
    Mutant(
        "lua: a task that is held back never expires",
        {"if extra.expires then jobs.set_expiry(number, job, lane) end": ""},
        "test_tasks_expire_on_time_whatever_holds_them",
    ),
    Mutant(
        "lua: a resent send is stored twice",
        {"struct.unpack('d', receipt) >= serial": "false"},
        "test_a_lost_reply_neither_loses_repeats_nor_charges_twice[redis]",
    ),
    Mutant(
        "lua: a resent claim is granted afresh",
        {"if free + ahead > 0 and serial <= worker.serial then": "if false then"},
        "test_a_lost_reply_neither_loses_repeats_nor_charges_twice[redis]",
        stalls=True,
    ),
    Mutant(
        "lua: a worker can settle its successor's attempt",
        {"if job and job.worker == worker.id and job.ticket == ticket then": "if job and job.worker then"},
        "test_a_thawed_worker_hears_lease_lost_and_cannot_settle_its_successors_task",
        stalls=True,
    ),
    Mutant(
        "lua: a dead worker's tasks never come back",
        {"if due <= now then dismiss(oldest[1], 'Died') end": ""},
        "test_a_killed_workers_tasks_and_slots_come_back_with_no_new_send",
        stalls=True,
    ),
    Mutant(
        "lua: workers get no time to come back after Redis was away",
        {"max(tonumber(oldest[2]), reaping_starts())": "tonumber(oldest[2])"},
        "test_redis_restarts_after_longer_than_a_lease[threads]",
    ),
    Mutant(
        "lua: a task gets one delivery too many",
        {"deaths >= job.deliveries and": "deaths > job.deliveries and"},
        "test_after_max_deliveries_it_fails_with_worker_lost",
    ),
    Mutant(
        "lua: an interrupted task goes to the back of the line",
        {"jobs.note(number, job, 'redelivered', true)": "job.place = lanes.next_place()"},
        "test_an_interrupted_task_goes_to_the_head_and_other_workers_see_nothing",
    ),
    Mutant(
        "lua: a revoke is forgotten before the task is sent",
        {"is_revoked(lapses, job) if lapses.get(": "is_revoked(lapses, job) if false and lapses.get("},
        "test_a_revoke_holds_with_no_worker_up[redis]",
    ),
    Mutant(
        "lua: a retry loses its checkpoint",
        {"redis.call('COPY', jobs.checkpoint_key(follows), jobs.checkpoint_key(number)) == 1": "false"},
        "test_retries_keep_the_tenant_and_the_checkpoint[redis]",
    ),
    Mutant(
        "lua: two runs of a slot processor hold its lock at once",
        {"if alive then return { encode(false) } end": ""},
        "test_a_slot_that_is_cut_short_skips_nothing[15-True]",
    ),
]

LEAKS = [
    Mutant(
        "lua: a finished task's message is left in Redis",
        {"records.write(work, 'm' .. number, false)": ""},
        "test_a_send_by_name_goes_to_the_backlog_and_not_to_the_broker",
    ),
    Mutant(
        "lua: a stamp's index is left in Redis",
        {"NO_EXTRA) do call('SREM', prefix .. 'live:' .. stamp, number)": "NO_EXTRA) do"},
        "test_a_stamp_may_be_called_tenant",
    ),
    Mutant(
        "lua: a checkpoint is left in Redis",
        {"if extra.checkpoint and not extra.kept then": "if false then"},
        "test_a_replacement_starts_with_no_checkpoint",
    ),
]

MUTANTS = LIMITS + FAIRNESS + DELIVERY + LEAKS
