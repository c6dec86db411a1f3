"""Gets a model's replies as an evaluation does, through the same sampler, renderer and rollout, but scores none."""

import functools
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Literal, NotRequired, TypedDict

from workers.chat.offering import MALFORMED
from workers.chat.template import Refusal
from workers.data.problem import Message, Problem, ToolCall
from workers.envs.env import Env, Reward
from workers.envs.episode_settings import EpisodeOptions
from workers.envs.session import Ending, PacedEnv, Session
from workers.envs.tools.factory import load_tools
from workers.inference.model import FoundModel
from workers.inference.settings import InferenceSettings
from workers.models.policy import load_policy, load_trained
from workers.models.settings import ModelStageSettings
from workers.sampling.choice import SamplerChoice
from workers.sampling.episode import Episode, Limits
from workers.sampling.rollout import rollout
from workers.sampling.sampler import Sampler

Status = Literal["ok", "truncated", "too_long", "tool_calls", "max_turns", "failed"]


class Reply(TypedDict):
    status: Status
    text: NotRequired[str]
    reasoning: NotRequired[str]
    tool_calls: NotRequired[list[ToolCall]]
    error: NotRequired[str]


class Replier:
    def __init__(
        self,
        model: FoundModel,
        settings: InferenceSettings,
        scratch: Path,
        stack: ExitStack,
        batch_size: int | None = None,
    ) -> None:
        """`stack` closes the sampler."""
        prompting = model.prompting
        episodes = EpisodeOptions(**prompting.episodes or {})
        self._env = _ToolEnv(settings.tools, episodes) if settings.tools else _OneReply()
        loading = ModelStageSettings(
            model=model.folder,
            corpus=scratch,
            output_dir=scratch,
            chat_template_kwargs=prompting.chat_template_kwargs,
            max_length=prompting.max_length,
            device=settings.device,
            gpu_dtype=prompting.gpu_dtype,
        )
        self.policy = load_trained(loading, model.adapter) if model.adapter else load_policy(loading)
        self.limits = Limits(prompting.max_tokens, self.policy.max_length)
        self._temperature, self._stack = settings.temperature, stack
        self._choice = SamplerChoice(self.policy, settings)
        self._opening = self._choice.open(scratch, batch_size)

    @functools.cached_property
    def sampler(self) -> Sampler:
        return self._stack.enter_context(self._opening)

    @property
    def is_slow(self) -> bool:
        return self.policy.device.type != "cuda" and self._choice.name == "transformers"

    def play(self, problems: Sequence[Problem], seeds: Sequence[str]) -> list[Episode]:
        given = (problems, self._env, self.sampler, self.policy.renderer, self.limits)
        return [episode for (episode,) in rollout(*given, seeds=seeds, temperature=self._temperature)]

    def replies(self, problems: Sequence[Problem], seeds: Sequence[str]) -> list[Reply]:
        """A chat that the template refuses fails alone."""
        refused = {at: why for at, problem in enumerate(problems) if (why := self._refusal(problem))}
        kept = [at for at in range(len(problems)) if at not in refused]
        played = map(reply_of, self.play([problems[at] for at in kept], [seeds[at] for at in kept]))
        return [
            {"status": "failed", "error": refused[at]} if at in refused else next(played) for at in range(len(seeds))
        ]

    def _refusal(self, problem: Problem) -> str | None:
        # Every template takes one question, and to render it twice would slow a large file down.
        if sum(turn["role"] != "system" for turn in problem.messages) > 1:
            try:
                self.policy.renderer.prompt(self._env.start(problem))
            except Refusal as refusal:
                return str(refusal)
        return None


def reply_of(episode: Episode) -> Reply:
    if episode.reward.error and episode.stop_reason not in ("max_length", "max_turns"):
        return {"status": "failed", "error": episode.reward.error}
    if not episode.replies:
        return {"status": "too_long"}
    last = episode.turns[-1].reply
    reply: Reply = {"status": "ok", "text": last["content"]}
    if reasoning := last.get("reasoning_content"):
        reply["reasoning"] = reasoning
    if calls := last.get("tool_calls"):
        reply["status"], reply["tool_calls"] = "tool_calls", calls
    if episode.stop_reason in ("length", "max_length"):
        reply["status"] = "truncated"
    elif episode.stop_reason == "max_turns":
        reply["status"] = "max_turns"
    elif MALFORMED in last:
        reply["status"], reply["error"] = "failed", "the model wrote a tool call that cannot be read"
    return reply


class _OneReply(Env):
    concurrency = 1

    def step(self, problem: Problem, conversation: list[Message]) -> Reward:
        return Reward(None)


class _ToolEnv(PacedEnv):
    def __init__(self, references: list[str], options: EpisodeOptions) -> None:
        self._tools = load_tools(references, options)
        self._tools.has_reward = False  # Their get_reward may need an answer, which these rows lack.
        self.max_turns, self.max_open = options.max_turns, options.max_open
        self.timeout, self.lockstep = options.timeout, options.lockstep

    def start(self, problem: Problem) -> list[Message]:
        return self._tools.opening(problem)

    def step(self, problem: Problem, conversation: list[Message]) -> list[Message] | Reward:
        raise TypeError("its episodes are played through sessions")

    def session(self, problem: Problem) -> Session:
        return self._tools.session(problem)

    def score_alone(self, problem: Problem, conversation: list[Message], own: Reward) -> dict[str, Reward]:
        return {}

    def score_together(self, endings: Sequence[Ending]) -> list[Reward | None]:
        return [Reward(None) for _ in endings]
