"""Policies that are a fixed row of actions: SFT's demonstrations, and the baselines."""

import random
from collections.abc import Sequence

from workers.data.problem import Message, Problem
from workers.envs.env import Env, Reward

_SHARE_OF_EACH_EXTRA = 0.25


def random_actions(tags: Sequence[str], max_steps: int, draw: random.Random) -> list[str]:
    """It shows every action, and never looks at the question or a reply: whom to ask is left for RL to learn."""
    actions = [draw.choice(tags)]
    for extra in ("call", "verify", "plan"):
        if draw.random() < _SHARE_OF_EACH_EXTRA and len(actions) + 1 < max_steps:
            if extra == "plan":
                actions.insert(0, f"plan ask {actions[0]}")
            else:
                actions.append(("verify " if extra == "verify" else "") + draw.choice(tags))
    return [*actions, "finish"]


def play(env: Env, problems: Sequence[Problem], scripts: Sequence[Sequence[str]]) -> list[tuple[list[Message], Reward]]:
    """Each problem's conversation and reward. A script must end its episode."""
    chats = [env.start(problem) for problem in problems]
    rewards: dict[int, Reward] = {}
    for turn in range(max(map(len, scripts), default=0)):
        playing = [at for at in range(len(problems)) if at not in rewards]
        for at in playing:
            chats[at] = [*chats[at], {"role": "assistant", "content": scripts[at][turn]}]
        for at, outcome in zip(playing, env.step_all([(problems[at], chats[at]) for at in playing]), strict=True):
            if isinstance(outcome, Reward):
                rewards[at] = outcome
            else:
                chats[at] += outcome
    return [(chat, rewards[at]) for at, chat in enumerate(chats)]
