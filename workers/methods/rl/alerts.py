"""Points out a reward from which RL can learn nothing, while there is still time to stop it."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass

from workers.envs.probe import reward_alerts
from workers.methods.rl.environments import Environment
from workers.methods.rl.settings import RlSettings
from workers.stage.files import JsonObject
from workers.training.launch import is_main_process

_FIRST_STEPS = 3


@dataclass
class _Streak:
    """The episodes, from the very first on, that got one and the same reward."""

    value: float
    episodes: int = 0
    steps: int = 0
    ended: bool = False
    said: bool = False


class RewardAlerts:
    def __init__(self, settings: RlSettings, training: Sequence[Environment]) -> None:
        # Pure distillation learns nothing from the reward anyway.
        self._watches = bool(settings.reward_weight) and is_main_process()
        self._names = {each.name: "the reward" + f" of {each.name}" * (len(training) > 1) for each in training}
        self._streaks: dict[str, _Streak] = {}
        self._probed: list[str] = []
        for each in training if self._watches else ():
            scoring = settings.environments[each.name].scoring(settings.env)
            self._probed += reward_alerts(scoring, each.problems, self._names[each.name])

    def observe(self, groups: Iterable[tuple[str, Sequence[float]]], step: int, total_steps: int) -> None:
        """`groups` has each group's environment and rewards."""
        for name, rewards in groups if self._watches else ():
            for reward in rewards:
                if not (streak := self._streaks.setdefault(name, _Streak(reward))).ended:
                    streak.ended = reward != streak.value
                    streak.episodes, streak.steps = streak.episodes + (not streak.ended), step
        for name, streak in self._streaks.items():
            if not (streak.ended or streak.said) and streak.episodes > 1 and step >= min(_FIRST_STEPS, total_steps):
                streak.said = True
                print(f"ALERT: {self._sentence(name, streak)}", flush=True)

    def go_on(self, done: int, total_steps: int) -> None:
        """A very short run raises its alerts at its last step. One that continues it raises them at the usual step."""
        if done < min(_FIRST_STEPS, total_steps):
            for streak in self._streaks.values():
                streak.said = False

    def result(self, miniature: bool) -> JsonObject:
        """A streak that ended is only a warning. So is a miniature's that earned nothing, as random weights do."""
        said: dict[str, list[str]] = {"alerts": list(self._probed), "warnings": []}
        for name, streak in self._streaks.items():
            if streak.said:
                mild = streak.ended or (miniature and streak.value <= 0)
                said["warnings" if mild else "alerts"].append(self._sentence(name, streak))
        return {kind: sentences for kind, sentences in said.items() if sentences}

    def state_dict(self) -> JsonObject:
        return {"reward_streaks": {name: asdict(streak) for name, streak in self._streaks.items()}}

    def load_state_dict(self, state: JsonObject) -> None:
        # An older checkpoint does not say how the run began.
        unknown = {name: asdict(_Streak(0, ended=True)) for name in self._names}
        self._streaks = {name: _Streak(**own) for name, own in state.get("reward_streaks", unknown).items()}

    def _sentence(self, name: str, streak: _Streak) -> str:
        return (
            f"{self._names[name]} paid every episode the same, {streak.value:g}, for the first {streak.episodes} "
            f"episodes (up to step {streak.steps}), so they taught nothing. Either the reward is broken, or the task "
            "is too easy or too hard: read the replies in rollouts/."
        )
