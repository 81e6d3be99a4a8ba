from tests.chaos.run import run


def test_the_checker_catches_each_planted_fault(tmp_path):
    found, _ = run(tmp_path, seed=0, tasks=50, planted=True)
    assert found["lost"] == [(-3, 0, 0)]
    assert found["repeated"] == [(-2, 0, 0)]
    assert set(found["over a cap"]) == set(found["over a rate"]) == {"free-planted"}
    assert found["leaked"] == ["gate:planted"]
