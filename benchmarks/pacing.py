"""Times a round of episodes whose tools take from 0.1 to 5 s, at their own pace and in lockstep.

The model is a miniature, sampled by Transformers. The tools sleep, for times that the seed decides.
"""

import argparse
import random
import tempfile
import time
from pathlib import Path

from workers.data.problem import Message, Problem
from workers.envs.agent import AgentEnv
from workers.envs.env import Reward
from workers.envs.episode_settings import ENVIRONMENT, EnvironmentReward, EpisodeOptions
from workers.envs.rubric import RubricEnv, RubricPart, by_reward
from workers.envs.session import Session, SessionFactory
from workers.models.miniature import build_miniature
from workers.models.policy import Policy, load_policy
from workers.models.settings import ModelStageSettings
from workers.sampling.episode import Episode, Limits
from workers.sampling.rollout import rollout
from workers.sampling.transformers_sampler import TransformersSampler

EPISODES, TURNS, SECONDS, TARGET = 64, 6, (0.1, 5.0), 1.3


class SlowTools(SessionFactory):
    def session(self, problem: Problem) -> Session:
        return _Calls(list(problem.info["seconds"]))


class _Calls(Session):
    def __init__(self, seconds: list[float]) -> None:
        self._seconds = seconds

    def step(self, conversation: list[Message]) -> list[Message] | Reward:
        time.sleep(self._seconds.pop())
        return [{"role": "user", "content": "Done."}] if self._seconds else Reward(1.0)


def timed_round(policy: Policy, problems: list[Problem], tokens: int, lockstep: bool) -> tuple[float, list[Episode]]:
    rubric = RubricEnv([RubricPart(ENVIRONMENT, EnvironmentReward(), 1.0, optional=False)], by_reward)
    env, limits = AgentEnv(SlowTools(), rubric, EpisodeOptions(lockstep=lockstep)), Limits(tokens, policy.max_length)
    seeds, started = [problem.id for problem in problems], time.monotonic()
    groups = rollout(problems, env, TransformersSampler(policy), policy.renderer, limits, seeds=seeds, temperature=1.0)
    return time.monotonic() - started, [episode for (episode,) in groups]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--seeds", type=int, default=3, help="how many rounds of each kind")
    parser.add_argument("--max-tokens", type=int, default=16, help="in a reply")
    options = parser.parse_args()
    print("| tool times | slowest episode's tools | own pace | lockstep | same tokens |\n" + "| --- " * 5 + "|")
    worst = 0.0
    with tempfile.TemporaryDirectory() as name:
        build_miniature("qwen3", folder := Path(name))
        policy = load_policy(ModelStageSettings(model=folder, corpus=folder, output_dir=folder, device="cpu"))
        for seed in range(options.seeds):
            draw = random.Random(seed)
            times = [[draw.uniform(*SECONDS) for _ in range(TURNS)] for _ in range(EPISODES)]
            problems = [
                Problem(f"{seed}/{at}", [{"role": "user", "content": f"Task {at}"}], info={"seconds": own})
                for at, own in enumerate(times)
            ]
            slowest = max(map(sum, times))
            rounds = [timed_round(policy, problems, options.max_tokens, lockstep) for lockstep in (False, True)]
            cells = " | ".join(f"{seconds:.1f} s, {seconds / slowest:.2f}x" for seconds, _ in rounds)
            same = sum(one.tokens == other.tokens for one, other in zip(rounds[0][1], rounds[1][1], strict=True))
            print(f"| seed {seed} | {slowest:.1f} s | {cells} | {same} of {EPISODES} |", flush=True)
            worst = max(worst, rounds[0][0] / slowest)
    if worst > TARGET:
        raise SystemExit(f"A round took {worst:.2f} times as long as its slowest episode. The target is {TARGET}.")


if __name__ == "__main__":
    main()
