"""Faults in a worker's main process."""

from tests.mutants.mutant import Mutant

MUTANTS = [
    Mutant(
        "broker backlog: queues are not weighted",
        {"self._shares[queue].weight = weight": "self._shares[queue].weight = 1"},
        "test_workers_take_the_queues_by_weight[broker-weighted]",
    ),
    Mutant(
        "worker: stray tickets are never returned",
        {"in self._unknown.intersection(unknown):": "in ():"},
        "test_a_task_whose_end_redis_forgot_is_given_back_and_frees_its_slot",
        stalls=True,
    ),
    Mutant(
        "worker: a task is not told that its lease ran out",
        {"for attempt in lost], LEASE_LOST)": "for attempt in ()], LEASE_LOST)"},
        "test_a_thawed_worker_hears_lease_lost_and_cannot_settle_its_successors_task",
        stalls=True,
    ),
    Mutant(
        "worker: outcomes are dropped when their call fails",
        {"self.unsettled.extendleft(reversed(page))": "self._close(page)"},
        "test_a_task_that_ends_while_redis_is_away_does_not_run_again",
    ),
    Mutant(
        "worker: a child's death counts as the task's failure",
        {"self.stop(Died())": "self.stop(Failed())"},
        "test_a_task_whose_child_dies_runs_again_with_its_checkpoint",
        stalls=True,
    ),
    Mutant(
        "worker: a cold shutdown spends no delivery",
        {"Died() if self.request.time_start else Returned()": "Returned()"},
        "test_a_cold_shutdown_does_not_repeat_a_task_that_may_run_only_once",
    ),
    Mutant(
        "worker: ordinary tasks take every free slot",
        {"share = (share + self._odd_slot) // 2": "pass"},
        "test_ordinary_tasks_and_ours_share_the_pool[threads-config0]",
    ),
    Mutant(
        "worker: a revoke leaves the rest of a chain pending",
        {"request.id, stored, request=request,": "request.id, stored, request=None,"},
        "test_a_revoke_ends_the_chain_or_chord[redis-False]",
        stalls=True,
    ),
    Mutant(
        "worker: a death overwrites a stored success",
        {'if stored["status"] == states.SUCCESS:': "if False:"},
        "test_a_stored_success_stays_one_though_its_process_then_dies",
    ),
    Mutant(
        "worker: a task that Redis forgot is aborted",
        {"attempt.grant.ticket in renewal.lost and": "attempt.grant.ticket not in held and"},
        "test_a_task_finishes_though_redis_comes_back_empty",
    ),
    Mutant(
        "worker: a revoke calls errbacks",
        {"if request.errbacks and not isinstance(error, Revoked):": "if request.errbacks:"},
        "test_a_revoke_ends_the_chain_or_chord[redis]",
    ),
]
