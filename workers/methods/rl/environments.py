"""The environments that RL trains and evaluates on: named sets of problems, each with the way that it is scored."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from workers.data.problem import Message, Problem, read_split
from workers.envs.env import BatchEnv, Env, Reward, Turn
from workers.envs.load import load_env
from workers.envs.registry import Resources
from workers.envs.verifiers.sessions import CONTENT
from workers.envs.verifiers.settings import VerifiersOptions
from workers.methods.rl.options import EnvironmentOptions, EvalEnvironment, Evaluation, Sampling
from workers.methods.rl.settings import RlSettings
from workers.stage.errors import StageError

VALIDATION = "val"


@dataclass(frozen=True)
class Environment:
    name: str
    env: Env
    problems: list[Problem]


@dataclass(frozen=True)
class EvalTask:
    """An environment on which the policy is measured during training."""

    prefix: str
    """Of its metrics."""
    environment: Environment
    options: Evaluation
    """The environment's own, over those of `rl.eval` or `rl.validation`."""

    def is_scheduled(self, step: int) -> bool:
        """Whether it is due whatever the run's length."""
        return self.options.eval_base_model if step == 0 else step % self.options.interval == 0

    def is_due(self, step: int, total_steps: int) -> bool:
        return self.is_scheduled(step) or 0 < step == total_steps


def load_training(settings: RlSettings, resources: Resources) -> list[Environment]:
    loaded = [_load(name, own, settings, resources) for name, own in settings.environments.items()]
    return [_without_held_out(environment, settings) for environment in loaded]


def load_demonstrations(settings: RlSettings) -> list[Problem]:
    """What `imitation_weight` trains on. Empty without it."""
    if not settings.imitation_weight:
        return []
    folder, plugin = settings.demonstrations or settings.corpus, settings.env.plugin
    if plugin and folder == settings.corpus:
        raise StageError(
            f"the corpus's demonstrations do not show the {plugin.name}'s actions. Unset rl.imitation_weight, or train "
            "an SFT stage, whose demonstrations do."
        )
    if not (problems := [problem for problem in read_split(folder, "sft") if problem.demonstration]):
        raise StageError("the corpus has no demonstrations. Set task.demonstration, or unset rl.imitation_weight.")
    return problems


def load_eval_tasks(settings: RlSettings, resources: Resources) -> list[EvalTask]:
    greedy = Sampling(temperature=0, max_tokens=settings.max_tokens, chat_template_kwargs=settings.chat_template_kwargs)
    wanted = [(f"eval/{name}", name, own, settings.eval) for name, own in settings.eval.environments.items()]
    if settings.validation.interval:
        wanted.append((VALIDATION, "validation", EvalEnvironment(), Evaluation(**settings.validation.model_dump())))
    tasks = []
    for prefix, name, own, common in wanted:
        changes = own.model_dump(include={"interval", "num_examples", "rollouts_per_example"}, exclude_none=True)
        changes["sampling"] = own.sampling.over(common.sampling.over(greedy))
        environment = _load(name, own, settings, resources)
        if own.has_own_problems:
            problems = _untrained(name, environment.problems, settings)
            if dropped := len(environment.problems) - len(problems):
                print(f"{name}: left out {dropped} problems that the task trains on", flush=True)
            environment = replace(environment, problems=problems)
        tasks.append(EvalTask(prefix, environment, common.model_copy(update=changes)))
    return tasks


def _load(name: str, options: EnvironmentOptions, settings: RlSettings, resources: Resources) -> Environment:
    env = load_env(options.scoring(settings.env), resources)
    return Environment(name, env, _problems(name, options, settings))


def _problems(name: str, options: EnvironmentOptions, settings: RlSettings) -> list[Problem]:
    outside, source = options.scoring(settings.env).environment, options.split
    if options.has_own_problems and isinstance(outside, VerifiersOptions):
        rows, source = outside.problems(), outside.verifiers
    elif (settings.corpus / f"{options.split}.jsonl").is_file():
        rows = read_split(settings.corpus, options.split)
    else:
        present = ", ".join(sorted(path.stem for path in settings.corpus.glob("*.jsonl")))
        advice = f"It has {present}; task.splits adds more." if present else "Name a finished corpus stage's folder."
        raise StageError(f"{settings.corpus} has no {options.split}.jsonl for the environment {name}. {advice}")
    problems = [row for row in rows if all(row.info.get(column) == value for column, value in options.where.items())]
    if rows and not problems:
        raise StageError(
            f"no problem of {source} has {options.where}, so the environment {name} is empty. "
            f"The columns are: {', '.join(rows[0].info) or 'none'}."
        )
    if not problems:
        raise StageError(f"the corpus has no {options.split} problems for the environment {name}. Give it more data.")
    return problems


def _without_held_out(environment: Environment, settings: RlSettings) -> Environment:
    """Drop the problems that are also evaluated on. The corpus has done so only for its splits sft and rl."""
    options = settings.environments[environment.name]
    if options.split in ("rl", "sft") and not options.has_own_problems:
        return environment
    held_out = _rows(settings, settings.measured_splits)
    for name, own in settings.eval.environments.items():
        if own.has_own_problems:
            usable = _untrained(name, _problems(name, own, settings), settings)
            held_out += usable[: own.num_examples or settings.eval.num_examples]
    problems = _without(environment.problems, held_out)
    if not problems:
        raise StageError(f"every problem of the environment {environment.name} is also held out. Give it its own.")
    if dropped := len(environment.problems) - len(problems):
        print(f"{environment.name}: left out {dropped} problems that are also in a held-out split", flush=True)
    return replace(environment, problems=problems)


def _untrained(name: str, problems: list[Problem], settings: RlSettings) -> list[Problem]:
    """Those of an evaluation's own problems that are in none of the corpus's training splits."""
    splits = {"sft", *(own.split for own in settings.environments.values() if not own.has_own_problems)}
    if not (left := _without(problems, _rows(settings, splits))):
        raise StageError(f"the task trains on every problem of the evaluation {name}. Choose others in its args.")
    return left


def _rows(settings: RlSettings, splits: Iterable[str]) -> list[Problem]:
    present = [split for split in splits if (settings.corpus / f"{split}.jsonl").is_file()]
    return [row for split in present for row in read_split(settings.corpus, split)]


def _without(problems: list[Problem], others: list[Problem]) -> list[Problem]:
    questions, tasks = set(map(_question, others)), {row.info[CONTENT] for row in others if CONTENT in row.info}
    return [each for each in problems if _question(each) not in questions and each.info.get(CONTENT) not in tasks]


def _question(problem: Problem) -> tuple[str, ...]:
    return tuple(" ".join(m["content"].casefold().split()) for m in problem.messages if m["role"] != "system")


class Mixture(BatchEnv):
    """Hands each problem to its environment, so that the sampler gets the problems of all in one batch."""

    def __init__(self, environments: Sequence[Environment]) -> None:
        # By identity: two environments may hold equal problems, and score them differently.
        self._owners = {id(problem): each.env for each in environments for problem in each.problems}
        self._environments = environments

    def playing(self, problem: Problem) -> Env:
        return self._owners[id(problem)]

    def start(self, problem: Problem) -> list[Message]:
        return self.playing(problem).start(problem)

    def step_all(self, turns: Sequence[Turn]) -> list[list[Message] | Reward]:
        outcomes: dict[int, list[Message] | Reward] = {}
        for each in self._environments:
            if places := [at for at, (problem, _) in enumerate(turns) if self._owners[id(problem)] is each.env]:
                outcomes.update(zip(places, each.env.step_all([turns[at] for at in places]), strict=True))
        return [outcomes[at] for at in range(len(turns))]
