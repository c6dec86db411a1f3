from orchestrator.run.cluster.ray_job import short_grace_warning


def test_a_ray_job_is_warned_until_its_stop_leaves_the_commands_their_grace(monkeypatch):
    assert short_grace_warning([10, 60]) is None
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    assert "after 3 s, although their grace is up to 60 s" in short_grace_warning([10, 60])
    monkeypatch.setenv("RAY_JOB_STOP_WAIT_TIME_S", "60")
    assert short_grace_warning([10, 60]) is None
