import pytest

from workers.training.method import batch_at
from workers.training.schedule import learning_rate_at
from workers.training.settings import TrainingSettings


def test_every_epoch_shows_each_item_once_in_a_new_order():
    seen = [item for step in range(1, 6) for item in batch_at(range(10), 4, seed=0, step=step)]
    assert sorted(seen[:10]) == sorted(seen[10:]) == list(range(10))
    assert seen[:10] != seen[10:]
    assert batch_at(range(10), 4, seed=1, step=1) != seen[:4]


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [("constant", [0.5, 1, 1, 1, 1]), ("linear", [0.5, 1, 1, 2 / 3, 1 / 3]), ("cosine", [0.5, 1, 1, 0.75, 0.25])],
)
def test_the_learning_rate_warms_up_and_wastes_no_step_at_zero(schedule, rates):
    folders = dict.fromkeys(("model", "corpus", "output_dir"), ".")
    settings = TrainingSettings(**folders, learning_rate=1, warmup_ratio=0.4, schedule=schedule)
    assert [learning_rate_at(settings, step, 5) for step in range(1, 6)] == pytest.approx(rates)


@pytest.mark.parametrize(
    ("changes", "rates"),
    [
        ({"schedule": "wsd"}, [1, 1, 1, 1, 0.5]),
        ({"schedule": "wsd", "decay_ratio": 0.6, "min_learning_rate": 0.2, "warmup_steps": 2}, [0.5, 1, 0.8, 0.6, 0.4]),
        ({"schedule": "wsd", "decay_ratio": 1, "warmup_steps": 4}, [0.25, 0.5, 0.75, 1, 0.5]),
        ({"schedule": "linear", "min_learning_rate": 0.5}, [1, 0.9, 0.8, 0.7, 0.6]),
        ({"schedule": "cosine", "warmup_steps": 10}, [0.1, 0.2, 0.3, 0.4, 0.5]),
    ],
)
def test_wsd_decays_only_at_the_end_and_a_decay_heads_for_the_minimum(changes, rates):
    settings = TrainingSettings(model=".", corpus=".", output_dir=".", learning_rate=1, **changes)
    assert [learning_rate_at(settings, step, 5) for step in range(1, 6)] == pytest.approx(rates)
