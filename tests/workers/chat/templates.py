"""Small templates, each with one habit of a real model's."""

from benchmarks.templates import tokenizer_for
from workers.chat.renderer import Renderer

HEAD = "{% for m in messages %}<|open|>{{ m.role }}\n"
FOOT = "<|close|>\n{% endfor %}{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"
LISTS_TOOLS = "{% for t in tools or [] %}[{{ t.function.description }}]{% endfor %}"


def chatml(body="{{ m.content }}", before="", opening=""):
    return before + HEAD + body + FOOT.replace("assistant\n", "assistant\n" + opening)


def with_calls(call):
    return chatml("{{ m.content }}{% for c in m.tool_calls %}" + call + "{% endfor %}", before=LISTS_TOOLS)


EACH_ARGUMENT = "{% for k, v in c.function.arguments | items %}"
CALL_STYLES = {
    "json": with_calls(
        '<|do|>{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}<|od|>'
    ),
    "text": with_calls("{{ '<|do|>' + c.function.name + '<|with|>' + c.function.arguments + '<|od|>' }}"),
    "printed": with_calls("<|do|>{{ c.function.name }}<|with|>{{ c.function.arguments }}<|od|>"),
    "tags": with_calls(
        "<use={{ c.function.name }}>\n" + EACH_ARGUMENT + "<a={{ k }}>\n{{ v }}\n</a>\n{% endfor %}</use>"
    ),
    "python": with_calls(
        "<|do|>{{ c.function.name }}(" + EACH_ARGUMENT + "{{ k }}={{ v | tojson }}{{ '' if loop.last else ', ' }}"
        "{% endfor %})<|od|>"
    ),
}
REASONING = chatml(
    "{% if m.role == 'assistant' and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}",
    opening="{{ '<think></think>' if quick }}",
)
STRIPS_THINKING = chatml("{{ m.content.rpartition('</think>')[2] }}", opening="{{ '<think>\n' if opens }}")
# The last reply, an earlier one and a call each end with a token of their own.
CHANNELS = (
    LISTS_TOOLS + "{% for m in messages %}<|from|>{{ m.role }}{% if m.tool_calls %}"
    " to={{ m.tool_calls[0].function.name }}<|says|>{{ m.tool_calls[0].function.arguments | tojson }}<|wait|>"
    "{% elif m.role == 'assistant' %}{% set last = loop.last and not add_generation_prompt %}"
    "{% if last and m.thinking %}<|on|>aside<|says|>{{ m.thinking }}<|over|><|from|>assistant{% endif %}"
    "<|on|>main<|says|>{{ m.content }}{{ '<|out|>' if last else '<|over|>' }}"
    "{% else %}<|says|>{{ m.content }}<|over|>{% endif %}{% endfor %}{{ '<|from|>assistant' if add_generation_prompt }}"
)
NO_END_TOKEN = (
    "{% for m in messages %}{{ {'user': '<|me|>', 'system': '<|rules|>'}.get(m.role, '<|you|>') }}{{ m.content }}"
    "{% endfor %}{{ '<|you|>' if add_generation_prompt }}"
)
BARE_WORDS = (
    "{% for m in messages %}({{ m.role }})\n{{ m.content }}{{ eos_token }}\n{% endfor %}"
    "{{ '(assistant)\n' if add_generation_prompt }}"
)


def renderer_of(template, sentencepiece=False, **kwargs):
    return Renderer(tokenizer_for(template, sentencepiece), kwargs)


def say(role, content, **rest):
    return {"role": role, "content": content, **rest}


def taught(renderer, chat):
    """For each sample, all its text and the text that carries loss."""
    decode = renderer.tokenizer.decode
    first = next(at for at, message in enumerate(chat) if message["role"] == "assistant")
    samples = renderer.supervised_samples(chat[:first], chat[first:])
    return [(decode(sample.tokens), decode([sample.tokens[at] for at in sample.targets])) for sample in samples]
