"""Faults in sending a task and in running it."""

from tests.mutants.mutant import Mutant

MUTANTS = [
    Mutant(
        "sending: a group is sent member by member",
        {"> SLOW_GENERATOR and self._may_stream():": ">= 0:"},
        "test_a_group_or_chord_is_accepted_or_refused_whole[redis]",
    ),
    Mutant(
        "sending: accepted work's own sends can be refused",
        {"running is None or bool(running.request.is_eager)": "True"},
        "test_accepted_work_is_never_refused_later[redis]",
        stalls=True,
    ),
    Mutant(
        "sending: priorities are ignored",
        {"return int(priority or 0)": "return 0"},
        "test_priorities_mean_what_they_do_on_redis",
    ),
    Mutant(
        "sending: a resolver's failure forgets the tenant's tier",
        {"_keep(self._failed_at, tenant, time.monotonic())": "self._answers.pop(tenant, None)"},
        "test_a_failure_keeps_the_old_answer_and_its_age",
    ),
    Mutant(
        "tasks: a retry with headers of its own loses its tenant",
        {'if "headers" in options:': "if False:"},
        "test_a_retry_with_headers_of_its_own_keeps_the_tenant",
    ),
    Mutant(
        "tasks: is_aborted is true on a shutdown",
        {"return self.abort_signal.reason == REVOKED": "return self.abort_signal.aborted"},
        "test_is_aborted_is_true_only_after_a_revoke",
    ),
    Mutant(
        "tasks: RetryAfter spends a retry",
        {"isinstance(exc, Interruption) or": ""},
        "test_waiting_passes_through_a_catch_all_retry",
    ),
    Mutant(
        "tasks: a result is given up on when its backend is away",
        {"attempt is None or not attempt.concluding or": "True or"},
        "test_faults_of_the_result_backend_neither_fail_nor_hang_a_chord",
        stalls=True,
    ),
    Mutant(
        "sending: a slow answer of the resolver undoes a later one",
        {"elif known is None or known.asked_at <= answer.asked_at:": "else:"},
        "test_a_slow_answer_does_not_undo_a_later_refresh",
    ),
    Mutant(
        "sending: a refused canvas's members are announced",
        {"if part.checks and not self._accepted:": "if False:"},
        "test_no_member_of_a_refused_canvas_is_announced[redis]",
    ),
    Mutant(
        "tasks: a chord counts a member twice",
        {"count_members_once(backend) FirstResults": "FirstResults"},
        "test_repeats_before_and_after_the_join_change_nothing[counter]",
    ),
    Mutant(
        "slots: a killed pass is not counted as a try",
        {"if failure.label == progress.under_way:": "if False:"},
        "test_an_item_that_ends_every_pass_fails_only_its_slot",
        stalls=True,
    ),
    Mutant(
        "slots: a second pass repeats the items that are done",
        {"if key in done:": "if False:"},
        "test_a_failing_item_is_tried_three_more_times_and_holds_up_nothing[Keyed]",
    ),
    Mutant(
        "slots: ticks pile up while no worker takes them",
        {"last.state == TaskState.PENDING": "False"},
        "test_ticks_do_not_pile_up_with_no_worker",
    ),
]
