"""A reward that cannot teach is pointed out in the log and in the result."""

from workers import baselines
from workers.methods.rl.alerts import RewardAlerts
from workers.methods.rl.environments import load_training
from workers.stage.files import read_result

ANYTHING = {"reward": "regex", "reward_args": {"pattern": ""}}


def test_rl_points_out_a_reward_that_pays_anything_before_and_in_its_first_steps(train, tmp_path, capsys):
    train(env=ANYTHING)
    empty, flat = read_result(tmp_path / "rl")["alerts"]
    assert "pays an empty reply as much" in empty
    assert "paid every episode the same, 1, for the first 64 episodes" in flat
    log = capsys.readouterr().out
    assert log.startswith(f"ALERT: {empty}")
    assert log.count("paid every episode the same, 1, for the first 48 episodes") == 1


def test_the_baselines_point_it_out_without_waiting_for_sft(miniature, echo_corpus, tmp_path):
    folders = {"model": miniature(), "corpus": echo_corpus, "output_dir": tmp_path}
    baselines.run(baselines.Settings(**folders, device="cpu", env=ANYTHING, max_tokens=2))
    assert "pays an empty reply as much" in read_result(tmp_path)["alerts"][0]


def test_a_flat_start_survives_a_resume_and_is_only_a_warning_once_rewards_differ(rl_settings):
    def watch():
        return RewardAlerts(settings, training)

    settings = rl_settings()
    training = load_training(settings, None)
    name, first, resumed, varied = training[0].name, watch(), watch(), watch()
    first.observe([(name, [0, 0])], 1, 9)
    resumed.load_state_dict(first.state_dict())
    for step in (2, 3):
        resumed.observe([(name, [0, 0])], step, 9)
        varied.observe([(name, [0, 1])], step, 9)
    assert varied.result(miniature=False) == {}
    assert "the first 6 episodes" in resumed.result(miniature=False)["alerts"][0]
    assert list(resumed.result(miniature=True)) == ["warnings"]
    resumed.observe([(name, [0, 1])], 4, 9)
    assert list(resumed.result(miniature=False)) == ["warnings"]
