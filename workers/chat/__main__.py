"""Chat with a model, prompted as it was in training. Each line of the standard input is one message."""

import sys
import tempfile
from contextlib import ExitStack, redirect_stdout
from pathlib import Path

from workers.inference.model import find_model
from workers.inference.settings import InferenceSettings
from workers.stage.command import main
from workers.stage.errors import StageError


class Settings(InferenceSettings):
    history: bool | None = None
    """Whether the model sees the earlier exchanges. Unset, it does, unless it was trained on single questions."""


def run(settings: Settings) -> None:
    out = sys.stdout
    with ExitStack() as stack:
        stack.enter_context(redirect_stdout(sys.stderr))
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="chat-")))
        model = find_model(settings, scratch)

        from workers.inference.conversation import Conversation
        from workers.inference.replier import Replier

        replier = Replier(model, settings, scratch, stack)
        _ = replier.sampler  # So that the first message does not wait for an engine.
        remembers = not model.prompting.is_single_turn if settings.history is None else settings.history
        if settings.history is None and not remembers:
            print("Note: the model was trained on single questions, so it gets each alone. For a chat, add --history")
        conversation = Conversation(replier, model.prompting, out, settings.seed, remembers=remembers)
        try:
            conversation.run()
        except KeyboardInterrupt:
            print()
            sys.exit(130)
        except UnicodeError:
            raise StageError("the standard input is not UTF-8. For a file, use python -m workers.predict.") from None
        if conversation.unanswered and not sys.stdin.isatty():
            raise StageError(f"{conversation.unanswered} messages got no reply. The notes above say why.")


if __name__ == "__main__":
    main(Settings, run, __doc__)
