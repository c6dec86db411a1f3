from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer

from workers.chat.renderer import Renderer
from workers.data.problem import Problem
from workers.envs.load import load_env
from workers.envs.settings import EnvSettings
from workers.evaluation.held_out import CannedSampler
from workers.sampling.episode import Limits
from workers.sampling.rollout import rollout
from workers.sampling.sampler import Completion
from workers.stage.errors import StageError

# Only the last reply shows its thinking, and a prompt opens the thinking or closes it empty.
THINKING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.last %}<think>\n\n</think>\n\n{% endif %}{{ m.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n"
    "{% if not enable_thinking %}{{ '\n</think>\n\n' }}{% endif %}{% endif %}"
)
# A prompt opens a reply in a way that the finished chat does not show.
PROMPT_ONLY = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: <think>{% endif %}"
)
PROMPT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "One?"}]
TURNS = [
    {"role": "assistant", "content": "Uno"},
    {"role": "user", "content": "Two?"},
    {"role": "assistant", "content": "Dos"},
]


@pytest.fixture
def tokenizer(miniature):
    return AutoTokenizer.from_pretrained(miniature())


def trained_text(tokenizer, sample):
    return tokenizer.decode([sample.tokens[at] for at in sample.targets])


def test_only_the_replies_and_their_end_tokens_carry_loss_in_a_two_turn_chat(tokenizer):
    (sample,) = Renderer(tokenizer).supervised_samples(PROMPT, TURNS)
    assert trained_text(tokenizer, sample) == "Uno<|im_end|>Dos<|im_end|>"
    assert tokenizer.decode(sample.tokens) + "\n" == tokenizer.apply_chat_template(PROMPT + TURNS, tokenize=False)


def test_replies_inside_the_prompt_carry_no_loss(tokenizer):
    (sample,) = Renderer(tokenizer).supervised_samples(PROMPT + TURNS[:2], TURNS[2:])
    assert trained_text(tokenizer, sample) == "Dos<|im_end|>"


@pytest.mark.parametrize(
    ("template", "thinking", "last_reply"),
    [(THINKING, False, "Dos"), (THINKING, True, "\n</think>\n\nDos"), (PROMPT_ONLY, True, "\n</think>\n\nDos")],
)
def test_each_reply_is_trained_after_exactly_its_inference_prompt(tokenizer, template, thinking, last_reply):
    tokenizer.chat_template = template
    samples = Renderer(tokenizer, {"enable_thinking": thinking}).supervised_samples(PROMPT, TURNS)
    for sample, history in zip(samples, (PROMPT, PROMPT + TURNS[:2]), strict=True):
        inference = tokenizer.apply_chat_template(history, add_generation_prompt=True, enable_thinking=thinking)
        assert sample.tokens[: sample.targets[0]] == inference["input_ids"]
    assert trained_text(tokenizer, samples[-1]) == last_reply + "<|im_end|>"


def test_the_templates_end_token_is_used_where_the_tokenizer_names_another(tokenizer):
    tokenizer.eos_token = "<|endoftext|>"
    renderer = Renderer(tokenizer)
    assert trained_text(tokenizer, renderer.supervised_samples(PROMPT, TURNS[:1])[0]) == "Uno<|im_end|>"
    assert renderer.stop_ids == set(tokenizer.convert_tokens_to_ids(["<|im_end|>", "<|endoftext|>"]))


def test_a_model_with_no_template_gets_plain_turns_and_says_so(tokenizer, capsys):
    tokenizer.chat_template = None
    (sample,) = Renderer(tokenizer).supervised_samples(PROMPT[1:], TURNS[:1])
    assert tokenizer.decode(sample.tokens) == "User:\nOne?\n\nAssistant:\nUno<|im_end|>"
    assert "no chat template" in capsys.readouterr().out


def test_a_template_that_refuses_a_role_is_a_clear_error(tokenizer):
    refusal = "{% if messages[-1].role == 'tool' %}{{ raise_exception('No tool role') }}{% endif %}"
    tokenizer.chat_template = refusal + tokenizer.chat_template
    with pytest.raises(StageError, match="roles system, user, tool: No tool role"):
        Renderer(tokenizer).prompt([*PROMPT, {"role": "tool", "content": "7"}])


def test_a_template_that_fails_in_python_is_a_clear_error(tokenizer):
    tokenizer.chat_template = "{{ messages[0].content + 1 }}"
    with pytest.raises(StageError, match="can only concatenate"):
        Renderer(tokenizer)


def test_tool_calls_are_trained_or_refused_but_never_dropped(tokenizer):
    call = [{"role": "assistant", "content": "", "tool_calls": [{"name": "add"}]}]
    with pytest.raises(StageError, match="has tool_calls"):
        Renderer(tokenizer).supervised_samples(PROMPT, call)
    calls = "{% for call in message.tool_calls %}{{ call.name }}(){% endfor %}"
    tokenizer.chat_template = tokenizer.chat_template.replace("{{ message.content }}", "{{ message.content }}" + calls)
    assert trained_text(tokenizer, Renderer(tokenizer).supervised_samples(PROMPT, call)[0]) == "add()<|im_end|>"


@pytest.mark.parametrize(
    ("template", "thinking", "written", "seen", "correct"),
    [
        (THINKING, True, "maybe 18", ("maybe 18", ""), False),
        (THINKING, True, "18<|im_end|>", ("18", ""), False),
        (THINKING, True, "9</think>18<|im_end|>", ("9", "18"), True),
        (THINKING, False, "18<|im_end|>", (None, "18"), True),
        (PROMPT_ONLY, True, "maybe 18", ("maybe 18", ""), False),
        (PROMPT_ONLY, True, "18<|im_end|>", (None, "18"), True),  # As the whole chats of this template have it.
    ],
)
def test_rewards_see_no_thinking_that_a_prompt_opened(tokenizer, template, thinking, written, seen, correct):
    tokenizer.chat_template = template
    renderer, tokens = Renderer(tokenizer, {"enable_thinking": thinking}), tokenizer.encode(written)
    ending = "stop" if tokens[-1] in renderer.stop_ids else "length"
    sampler = SimpleNamespace(sample=lambda *_: [Completion(tokens, [0.0] * len(tokens), ending)])
    env = load_env(EnvSettings(reward="numeric"))
    ((episode,),) = rollout([Problem("p", PROMPT, "18")], env, sampler, renderer, Limits(50, 500), seeds=["0"])
    reply = episode.conversation[-1]
    assert ((reply.get("reasoning_content"), reply["content"]), episode.reward.correct) == (seen, correct)
    assert episode.tokens == renderer.prompt(PROMPT) + tokens

    canned = CannedSampler(["18"], renderer)
    ((trivial,),) = rollout([episode.problem], env, canned, renderer, Limits(50, 500), seeds=["0"])
    assert trivial.reward.correct
