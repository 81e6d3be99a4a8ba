"""Faults in keys, true costs and preemption."""

from tests.mutants.mutant import Chaos, Mutant


def seed(number):
    return f"test_a_seed_keeps_every_promise[{number}]"


MODEL = [
    Mutant(
        "model: a duplicate waits beside its survivor",
        {"if job and not job.extra.revoked and": "if job and job.extra.expires and"},
        seed(25),
    ),
    Mutant(
        "model: a send is merged into a run that has started",
        {"(key.merges == 'end' or not has_started(job))": "true"},
        seed(25),
    ),
    Mutant(
        "model: a key's jobs run together",
        {"~= number then keys.block(job) end": "== nil then keys.block(job) end"},
        seed(25),
    ),
    Mutant(
        "model: a job starts beside its key's running one",
        {"'0')[1] ~= number then": "'0')[1] ~= number and not jobs.find(call('ZRANGE', order, 0, 0)[1]).worker then"},
        seed(25),
    ),
    Mutant("model: a retry goes to the back of its key", {"score or number, number": "number, number"}, seed(20)),
    Mutant(
        "model: a survivor keeps its old arguments",
        {"records.write(work, 'm' .. number, message) end -- Merges": "end\n-- Merges"},
        seed(25),
    ),
    Mutant(
        "model: a key's next job is never let go",
        {"if job and job.lane then keys.unblock(first, job) end": ""},
        seed(25),
    ),
    Mutant(
        "model: a key's record outlives its last job",
        {"== number then records.write(work, 'k' .. key.id, false) end": "== number then key.merges = nil end"},
        seed(25),
    ),
    Mutant(
        "model: a debounce starts without waiting for quiet",
        {"local quiet = math.max(duplicate.place, lanes.place_after(key.quiet))": "local quiet = place"},
        seed(25),
    ),
    Mutant(
        "model: an overrun is forgiven",
        {"(gate, cost - charged[name],": "(gate, math.min(cost - charged[name], 0),"},
        seed(29),
    ),
    Mutant(
        "model: a debt ends with its window",
        {"if debt > fits then postpone_entries": "if false then postpone_entries"},
        seed(27),
    ),
    Mutant("model: a refund wakes nobody", {"if amount < 0 then states.revisit(gate.id) end": ""}, seed(29)),
    Mutant("model: a task steps aside for one that is held", {"return not shut end": "return true end"}, seed(23)),
    Mutant("model: a task steps aside at once", {"if left > 0 then wait =": "if false then wait ="}, seed(23)),
    Mutant("model: nothing steps aside", {"then ask_for(queue, flow) end": "then wait = wait end"}, seed(23)),
]

AHEAD = [
    Mutant(
        "model: a task that was claimed ahead starts after it is cancelled",
        {"if not self.ledger.held.get(ticket):": "if False:"},
        seed(30),
    ),
    Mutant(
        "model: a task that was claimed ahead is never late", {"LATEST_SECONDS = 0.05": "LATEST_SECONDS = 5"}, seed(96)
    ),
    Mutant(
        "ahead: a rate that was set after the claim gives a refund",
        {"if claim.rates == rates_of((require('lib.gates').of(lane, claim.job))) then": "if true then"},
        "test_a_rate_that_was_set_after_the_claim_gives_no_refund[another window]",
    ),
]

KEYS = [
    Mutant(
        "keys: a duplicate's result does not say so",
        {"result.ignored, result.duplicate = dropped.ignored, True": "result.ignored = dropped.ignored"},
        "test_a_duplicate_gets_the_survivors_result",
    ),
    Mutant(
        "keys: a key crosses tenants",
        {"[rule.name or [self.task], tenant, parts]": "[rule.name or [self.task], parts]"},
        "test_a_duplicate_gets_the_survivors_result",
    ),
    Mutant(
        "keys: a default argument makes another key",
        {"call.apply_defaults() return call.arguments": "return call.arguments"},
        "test_without_by_the_key_is_all_arguments_however_they_are_passed",
    ),
    Mutant(
        "keys: a survivor takes its duplicate's id",
        {"duplicate.extra.body, true": "duplicate.extra.body, nil"},
        "test_keep_last_keeps_the_id_and_takes_the_newest_arguments[1]",
    ),
    Mutant(
        "keys: a survivor's old large message is left behind",
        {"if extra.body then call('UNLINK', records.prefix .. extra.body) end": ""},
        "test_keep_last_keeps_the_id_and_takes_the_newest_arguments[100000]",
    ),
    Mutant(
        "keys: a retry counts as not started",
        {"or job.extra.redelivered or job.extra.retry": "or job.extra.redelivered"},
        "test_a_retry_is_no_survivor_until_start",
    ),
    Mutant(
        "keys: until='end' ends with the first try",
        {"(not follows or records.read(work, 'k' .. key.id) == follows)": "not follows"},
        "test_a_send_during_a_run_or_its_retry[end]",
    ),
    Mutant(
        "keys: a duplicate never brings its survivor forward",
        {"or job.place, duplicate.place)": "or job.place)"},
        "test_a_duplicate_that_is_due_sooner_brings_the_survivor_forward",
    ),
    Mutant(
        "keys: the shortcut passes over a survivor's expiry",
        {"is_due and not job.extra.expires and": "is_due and"},
        "test_in_a_run_of_duplicates_only_one_that_changes_the_survivor_makes_a_message",
    ),
    Mutant(
        "keys: a survivor's retry has the expiry of its message",
        {"if follows and key.lasts then": "if false then"},
        "test_a_survivors_retry_expires_only_when_its_duplicate_would_have_too",
    ),
    Mutant(
        "keys: a large group's duplicates spend the guard",
        {"= survivors.find(key) and key.id or nil": "= survivors.find(key) and nil"},
        "test_a_duplicate_spends_no_guard",
    ),
    Mutant(
        "keys: a group's result has a repeated survivor only once",
        {"result.join_native = result.join": "pass"},
        "test_a_groups_result_holds_the_survivor_in_each_place",
    ),
    Mutant(
        "keys: a task that something follows is merged",
        {'"keeps_last": self.keep == "last"} if may_merge else {}': '"keeps_last": self.keep == "last"}'},
        "test_a_task_that_something_follows_is_never_merged",
    ),
    Mutant(
        "keys: sends with different errbacks are merged",
        {"if not errbacks: return": "if True:\n        return"},
        "test_sends_merge_if_their_errbacks_are_the_same_and_else_take_turns",
    ),
    Mutant(
        "keys: sends with different errbacks run together",
        {"id:sub(1, UNMARKED)": "id"},
        "test_sends_merge_if_their_errbacks_are_the_same_and_else_take_turns",
    ),
    Mutant(
        "keys: a debounce has no deadline",
        {"math.min(quiet, job.extra.key.deadline or quiet)": "quiet"},
        "test_a_debounce_waits_for_quiet_and_at_most_max_wait",
    ),
    Mutant(
        "keys: tasks that share a name do not share the order",
        {'self.name = None if name is None else limit_name(name, "Ordered: name")': "self.name = None"},
        "test_an_order_survives_retries_waits_priorities_and_countdowns",
    ),
    Mutant(
        "keys: a failure does not hold its key",
        {"if key.held then return end": ""},
        "test_a_failure_holds_its_key_until_it_is_repaired",
    ),
    Mutant(
        "keys: a duplicate's callback misses a survivor that has ended",
        {"wait for ever. result.ready()": "wait for ever."},
        "test_a_duplicates_callback_is_called_as_any_results_is",
    ),
]

COSTS = [
    Mutant(
        "costs: a sliding limit keeps a refund",
        {"refund_entries(entries, -amount, charged_at + length)": "0"},
        "test_a_refund_lets_others_start_at_once[sliding]",
    ),
    Mutant(
        "costs: a fixed limit keeps a refund",
        {"max(used + debt + amount, 0)": "used + debt + max(amount, 0)"},
        "test_a_refund_lets_others_start_at_once[fixed]",
    ),
    Mutant(
        "costs: a fixed limit's debt ends with its window",
        {"total - debt, debt)": "total - debt, 0)"},
        "test_an_overrun_is_waited_out_over_several_windows[fixed]",
    ),
    Mutant(
        "costs: a smooth limit forgives an overrun",
        {"max(level + amount, min(level,": "max(level + min(amount, 0), min(level,"},
        "test_wrong_estimates_spend_the_true_limit[smooth]",
    ),
    Mutant(
        "costs: a smooth limit loses a late refund",
        {"(state.line or state.pace) and charge or 0": "0"},
        "test_a_smooth_limit_is_spent_though_true_costs_come_late",
    ),
    Mutant(
        "costs: a smooth limit saves up a refund",
        {"(state.line or state.pace) and charge or 0": "charge or 0"},
        "test_a_smooth_limit_saves_up_no_refund_while_nobody_waits",
    ),
    Mutant(
        "costs: a refund goes past a debt",
        {"max(debt - refund_entries(entries, -amount, charged_at + length), 0)": "0"},
        "test_a_refund_frees_no_room_that_a_later_overrun_needs",
    ),
    Mutant(
        "costs: a sliding limit takes a late refund from later charges",
        {"if amount < 0 and charged_at and charged_at + length <= now then return end": ""},
        "test_a_refund_to_a_window_that_is_over_frees_nothing[sliding]",
    ),
    Mutant(
        "costs: a fixed limit takes a late refund from a later window",
        {"windows.fixed_ends(charged_at, limit, period, 0) <= now": "false"},
        "test_a_refund_to_a_window_that_is_over_frees_nothing[fixed]",
    ),
    Mutant(
        "costs: a correction makes old charges look new",
        {"min(opened, last - length)": "now"},
        "test_a_late_refund_does_not_merge_old_charges_into_the_next",
    ),
    Mutant(
        "costs: a limiter's refund pays no debt",
        {"debt = max(debt + amount, 0)": ""},
        "test_a_limiter_adjusts_the_budget_that_tasks_wait_for",
    ),
    Mutant(
        "costs: usage counts the estimate",
        {"charged[name] = cost": ""},
        "test_a_refund_lets_others_start_at_once[sliding]",
    ),
    Mutant(
        "costs: February never has a leap day",
        {"is_leap and 366 or 365": "365"},
        "test_a_month_is_a_calendar_month",
    ),
    Mutant(
        "preemption: a newcomer is taken to be in debt",
        {"math.max(fair.clock(queue, flow), queue.clock)": "fair.clock(queue, flow)"},
        "test_a_newcomer_takes_a_slot_of_a_tenant_that_is_behind_the_queues_clock",
    ),
]

CHAOS = [
    Mutant(
        "chaos: a debounce keeps the first arguments",
        {'{"merges": "start", "keeps_last": True}': '{"merges": "start", "keeps_last": False}'},
        Chaos("broken key"),
    ),
    Mutant("chaos: true costs are ignored", {"(gate, cost - charged[name],": "(gate, 0,"}, Chaos("overspent")),
    Mutant(
        "chaos: a task that steps aside loses its checkpoint",
        {"local asker = job.extra": "redis.call('UNLINK', jobs.checkpoint_key(number))\nlocal asker = job.extra"},
        Chaos("wrong checkpoint"),
    ),
]

MUTANTS = MODEL + AHEAD + KEYS + COSTS + CHAOS
