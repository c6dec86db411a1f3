"""The settings of `rl`."""

import math
from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from workers.envs.registry import Resources, TrainingResourceSettings
from workers.envs.settings import EnvSettings
from workers.methods.rl.algorithm_settings import AlgorithmSettings
from workers.methods.rl.functions import OFFERED, Function, Kind
from workers.methods.rl.options import Buffer, Evaluation, Filters, Name, TrainingEnvironment, Validation
from workers.models.settings import SamplingSettings
from workers.sampling.settings import EngineSettings, require_vllm
from workers.stage.settings import UNKEYED, InConfig
from workers.training.recipe import Growth
from workers.training.settings import TrainingSettings


class RlSettings(AlgorithmSettings, TrainingResourceSettings, EngineSettings, SamplingSettings, TrainingSettings):
    stage: ClassVar[str] = "rl"

    adapter: Path
    """The folder of the sft stage, or of a PEFT adapter."""
    env: EnvSettings
    """How replies are scored, as JSON."""
    environments: Annotated[dict[Name, TrainingEnvironment], InConfig(None)] = Field(
        default_factory=lambda: {"train": TrainingEnvironment()}
    )
    """What is trained on: for each name its weight, split, where and args. Unset, the task itself, named train."""
    learning_rate: PositiveFloat = 2e-5
    """The peak learning rate of AdamW."""
    method: Annotated[Literal["grpo", "rft"], InConfig(None)] = "grpo"
    """grpo is a policy loss on group advantages. rft, rejection fine-tuning, is cross-entropy on accepted episodes."""
    max_steps: PositiveInt = 100
    """How many steps to make. Each samples one batch."""
    epochs: PositiveFloat | None = None
    """Passes over the problems, whole or not. It takes the place of max_steps."""
    batch_size: PositiveInt = 64
    """Episodes in one step, over all GPUs."""
    rollouts_per_example: Annotated[int, Field(ge=2)] = 8
    """Episodes of one problem: a group, whose rewards are compared. It must divide batch_size."""
    temperature: PositiveFloat = 1.0
    """The only sampling setting: a model's generation config has no say."""
    temp_start: PositiveFloat | None = None
    """The temperature of the first step. It moves linearly to temp_end. Unset, `temperature`."""
    temp_end: PositiveFloat | None = None
    """The temperature of the last planned step. Unset, `temperature`."""

    rft_accept_exact_only: Annotated[bool, InConfig(None)] = True
    """Accept only right episodes. Otherwise also those whose reward is above 0 and at least their group's mean."""
    rft_keep_best: PositiveInt | None = None
    """Accept only so many episodes of a group, those with the highest reward. Unset, all."""
    rft_diversity_boost: Annotated[PositiveFloat, InConfig(None)] = 3.0
    """The weight of an accepted episode that is diverse. The others have 1."""
    rft_diversity_threshold: Annotated[float, Field(ge=0, le=1), InConfig(None)] = 0.5
    """From this diversity on, an episode counts as diverse."""
    rft_force_diverse_rollouts: Annotated[bool, InConfig(None)] = True
    """Draw a reply again if it leaves its episode the same as another of the group."""

    plateau_patience: PositiveInt | None = None
    """Stop after this many batches without a rise in reward. Unset, never."""
    plateau_min_delta: Annotated[NonNegativeFloat, InConfig(None)] = 0.0
    """The reward must rise by more than this to count as rising."""
    plateau_window: Annotated[PositiveInt, InConfig(None)] = 1
    """The reward that is watched for a plateau is the mean over this many batches."""

    scale_advantages: bool = True
    """Divide advantages by their group's standard deviation."""
    clip_low: Annotated[float, Field(gt=0, le=1)] = 0.2
    """Importance ratios are clipped below at 1 - clip_low."""
    clip_high: PositiveFloat = 0.2
    """Importance ratios are clipped above at 1 + clip_high."""
    kl_weight: NonNegativeFloat = 0.0
    """The weight of the KL divergence from the policy that RL starts from."""
    mask_truncated: bool = False
    """Leave episodes that ran out of tokens out of the loss. Their rewards stay in the group's mean."""
    teacher: Path | None = None
    """A model to distil from: the folder of a fetch stage, or of a Transformers model."""
    teacher_weight: PositiveFloat = 1.0
    """The weight of the KL divergence from the teacher."""
    reward_weight: NonNegativeFloat = 1.0
    """The weight of the reward's advantage. With 0, only the teacher teaches."""
    buffer: Buffer = Buffer()
    """Which problems are skipped, as JSON."""
    filters: Filters = Filters()
    """What becomes of gibberish and repetition, as JSON."""

    max_async_level: NonNegativeInt = 0
    """How many steps sampling may run ahead of training. 0 is synchronous."""
    oversampling_factor: Annotated[float, Field(ge=1)] = 1.0
    """Sample this many times the batch, and prefer the groups whose rewards differ."""
    max_inflight_rollouts: Annotated[PositiveInt | None, UNKEYED] = None
    """The most episodes in play at once, over all GPUs."""
    vllm_gpus: Annotated[NonNegativeInt, UNKEYED] = 0
    """How many of the stage's GPUs on each node are vLLM's alone. With 0 it shares the trainer's."""

    eval: Evaluation = Evaluation()
    """Evaluation during training, as JSON."""
    validation: Validation = Validation()
    """Validation during training, as JSON."""
    keep: Literal["last", "best"] = "last"
    """Which step's adapter is the result: the last, or the best by validation."""
    problem_cap: PositiveInt | None = None
    """The budget's limit on the problems of an evaluation."""
    transcript_steps: Annotated[NonNegativeInt, UNKEYED] = 10
    """Save some episodes as text at the first step, and after every this many. 0 saves none."""

    @property
    def processes_per_node(self) -> int:
        return max(1, int(self.gpus) - self.vllm_gpus)

    def engine_gpus(self, rank: int) -> tuple[int, ...]:
        """The places, among its node's GPUs, of those that are this rank's engine's alone. The trainers' come first."""
        trainers = self.processes_per_node
        first = trainers + rank % trainers * (each := self.vllm_gpus // trainers)
        return tuple(range(first, first + each))

    @property
    def groups_in_a_batch(self) -> int:
        return self.batch_size // self.rollouts_per_example

    @property
    def groups_in_a_round(self) -> int:
        return math.ceil(round(self.groups_in_a_batch * self.oversampling_factor, 6))

    @property
    def keeps_reference(self) -> bool:
        teaches = self.teacher_context is not None and not self.teacher and self.self_teacher == "initial"
        return bool(self.kl_weight) or teaches

    def function(self, kind: Kind) -> Function:
        """The loss, advantage or filter that the settings name. It imports the user's file, if it is theirs."""
        offered = {name: getattr(self, name) for name in OFFERED[kind]} | {"max_tokens": self.reply_tokens}
        return Function.find(kind, getattr(self, kind), offered, getattr(self, f"{kind}_args"))

    def temperature_at(self, step: int, total_steps: int) -> float:
        start, end = self.temp_start or self.temperature, self.temp_end or self.temperature
        return start + (end - start) * (step - 1) / max(1, total_steps - 1)

    @property
    def may_pay(self) -> bool:
        """Whether any of its environments has a plug-in, whose calls may cost money, or a judge with a price."""
        judges = (judge for scoring in self._scorings() for _, judge in scoring.judges)
        return any(each.plugin for each in (self.env, *self._scorings())) or any(each.costs_money for each in judges)

    def _scorings(self) -> list[EnvSettings]:
        scored = (*self.environments.values(), *self.eval.environments.values())
        return [each.scoring(self.env) for each in scored] + [self.env] * bool(self.validation.interval)

    @property
    def growth(self) -> Growth:
        obstacle = self._schedule_obstacle() or self._sampling_obstacle() or self._spending_obstacle()
        return Growth(("epochs", "max_steps"), obstacle, Resources.limit_setting, Resources.is_stop_reason)

    def _sampling_obstacle(self) -> str | None:
        if (self.temp_start or self.temperature) != (self.temp_end or self.temperature):
            why = "rl.temp_start and rl.temp_end make every step's temperature depend on the length"
            return self._obstacle(why, "set only rl.temperature")
        if self.max_async_level:
            why = "with rl.max_async_level above 0, a longer run samples ahead where a shorter one ends"
            return self._obstacle(why, "set it to 0")
        return None

    def _spending_obstacle(self) -> str | None:
        """What was paid cannot be taken back, and would count in the longer run's costs and towards its limit."""
        if self.may_pay and self.schedule == "wsd":
            why = "with rl.schedule=wsd, a shorter run pays workers for a decay that a longer one does not have"
            return self._obstacle(why, "set rl.schedule=constant")
        if self.may_pay and (self.validation.interval or self.eval.environments):
            why = "a shorter run pays workers for a last evaluation that a longer one does not make"
            return self._obstacle(why, "unset rl.validation.interval and rl.eval.environments")
        return None

    @field_validator("env")
    @classmethod
    def _has_a_reward(cls, env: EnvSettings) -> EnvSettings:
        if env.reward is None:
            raise ValueError(
                "RL needs a reward, and the task has none. For data with no answers, "
                "set training_mode=sft-baseline; otherwise set task.reward"
            )
        return env

    @field_validator("environments", "eval")
    @classmethod
    def _can_be_scored(cls, given: dict[str, TrainingEnvironment] | Evaluation, info: ValidationInfo) -> object:
        environments = given.environments if isinstance(given, Evaluation) else given
        for name, environment in environments.items() if "env" in info.data else ():
            try:
                environment.scoring(info.data["env"])
            except ValidationError as error:
                fault = error.errors()[0]
                place = ".".join(map(str, (name, "args", *fault["loc"])))
                raise ValueError(f"{place}: {fault['msg'].removeprefix('Value error, ')}") from None
        return given

    @model_validator(mode="after")
    def _can_count_its_costs(self) -> Self:
        self.require_prices([name for scoring in self._scorings() for name in scoring.unpriced_judges])
        return self

    @model_validator(mode="after")
    def _sizes_fit(self) -> Self:
        if self.batch_size % self.rollouts_per_example:
            raise ValueError(
                f"rl.batch_size ({self.batch_size}) counts episodes, so it must be a multiple of "
                f"rl.rollouts_per_example ({self.rollouts_per_example})"
            )
        if self.minibatches > self.groups_in_a_batch:
            raise ValueError(
                f"a minibatch holds whole groups, and a batch has {self.groups_in_a_batch}. "
                f"Lower rl.minibatches ({self.minibatches}), or raise rl.batch_size"
            )
        if self.reply_tokens >= self.max_length:
            raise ValueError(
                f"rl.max_tokens ({self.max_tokens}) leaves no room for a prompt in rl.max_length ({self.max_length})"
            )
        least = self.rollouts_per_example * self.processes
        if self.max_inflight_rollouts and self.max_inflight_rollouts < least:
            raise ValueError(
                f"rl.max_inflight_rollouts ({self.max_inflight_rollouts}) must be at least {least}: "
                "each training process plays a problem's episodes together"
            )
        if (self.filters.repetition_tokens or 0) > self.max_tokens:
            raise ValueError(f"rl.filters.repetition_tokens exceeds rl.max_tokens ({self.max_tokens}): it cannot fire")
        return self

    @property
    def measured_splits(self) -> set[str]:
        return {"validation", "test"} | ({e.split for e in self.eval.environments.values()} - {"rl", "sft"})

    @model_validator(mode="after")
    def _learns_from_something(self) -> Self:
        if not self.environments:
            raise ValueError("rl.environments is empty. Name one, or set it to null for the task's own")
        for name, environment in self.environments.items():
            if environment.split in self.measured_splits:
                raise ValueError(
                    f"rl.environments.{name} would train on {environment.split}, which is held out. "
                    "Use the split rl, or one of task.splits that is not evaluated"
                )
        if not self.reward_weight and not (self.teacher or self.teacher_context):
            raise ValueError(
                "with rl.reward_weight=0 there is nothing to learn from. Set rl.teacher or rl.teacher_context"
            )
        if self.method == "rft" and self.teacher_context:
            raise ValueError("rl.teacher_context makes a term of GRPO's loss. Unset it, or set rl.method=grpo")
        if self.method == "rft" and (self.teacher or self.kl_weight):
            raise ValueError("rl.teacher and rl.kl_weight are terms of GRPO's loss. Unset them, or set rl.method=grpo")
        if self.keep == "best" and not self.validation.interval:
            raise ValueError("rl.keep=best chooses by validation. Set rl.validation.interval")
        return self

    @model_validator(mode="after")
    def _gpus_divide(self) -> Self:
        if not self.vllm_gpus:
            return self
        if self.vllm_url or self.sampler == "transformers":
            raise ValueError("rl.vllm_gpus is for an engine of the stage's own. Set it to 0, or set rl.sampler=vllm")
        if self.vllm_gpus >= self.gpus:
            raise ValueError(
                f"rl.vllm_gpus ({self.vllm_gpus}) leaves none of the stage's {self.gpus:g} GPUs for training. "
                f"Set stages.rl.resources.gpus={self.vllm_gpus + 1}"
            )
        if self.vllm_gpus % (trainers := self.processes_per_node):
            raise ValueError(
                f"each of the {trainers} training GPUs has an engine, so rl.vllm_gpus ({self.vllm_gpus}) must "
                f"be a multiple of {trainers}. To have them share one, run a server and set rl.vllm_url"
            )
        require_vllm("rl.vllm_gpus")
        return self
