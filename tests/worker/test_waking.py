from tests.harness.simulation import ScriptWorker


def test_a_late_run_of_the_flusher_leaves_an_idle_worker_on_call(make_fleet):
    fleet = make_fleet(result_backend=None)
    worker = ScriptWorker(fleet.app)
    assert worker.claim(4) == []
    with worker.driver.clock.in_force():
        worker.node.dispatcher.flusher.poke()
        worker.driver.work()
        fleet.work.delay()
        worker.driver.work()
    assert len(worker.worker.pool.submissions) == 1
