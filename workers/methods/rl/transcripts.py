"""A few of a step's episodes as text, for reading: numbers do not show how a reward is being gamed."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from workers.methods.rl.objective import Graded
from workers.stage.files import replacing

_GROUPS_AN_ENVIRONMENT = 2


def write_transcripts(output_dir: Path, step: int, by_environment: Mapping[str, Sequence[Sequence[Graded]]]) -> None:
    """Of each environment's first groups, the best and the worst episode, and the first that each filter caught."""
    with replacing(output_dir / "rollouts" / f"step-{step:06d}.txt") as file:
        for name, groups in by_environment.items():
            shown: list[Graded] = []
            for group in groups[:_GROUPS_AN_ENVIRONMENT]:
                ranked = sorted(group, key=lambda each: each.advantage or 0.0)
                shown += [ranked[-1], ranked[0]]
            everything = [each for group in groups for each in group]
            shown += [each for each in everything if each.gibberish][:1]
            shown += [each for each in everything if each.repetition][:1]
            shown += [each for each in everything if each.advantage is None][:1]
            file.writelines(_text(name, each) for each in {id(each): each for each in shown}.values())


def _text(environment: str, graded: Graded) -> str:
    episode, reward = graded.episode, graded.episode.reward
    facts = [f"policy {episode.policy_version}", f"ended by {episode.stop_reason}"]
    if reward.value is None:
        facts.append(f"not scored: {reward.error}")
    else:
        facts += [f"reward {reward.value:.4g}", f"advantage {graded.advantage:.4g}"]
    facts += [name for name in ("gibberish", "repetition") if getattr(graded, name)]
    lines = [f"=== {environment}, problem {episode.problem.id}: {', '.join(facts)}"]
    if reward.parts:
        lines.append(", ".join(f"{name} {value:.4g}" for name, value in reward.parts.items()))
    lines += [f"--- {message['role']}\n{message.get('content')}" for message in episode.conversation]
    return ("\n".join(lines) + "\n\n").encode(errors="replace").decode()
