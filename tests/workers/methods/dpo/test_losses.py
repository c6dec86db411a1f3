"""The rows and the losses of DPO and KTO, through the learner."""

import math
from dataclasses import replace

import pytest
import torch

from workers.chat.renderer import Renderer
from workers.data.problem import Problem
from workers.methods.dpo.losses import dpo_terms, estimate_kl, kto_terms
from workers.methods.dpo.rows import render
from workers.methods.sft import cross_entropy
from workers.models.logprobs import logprobs_by_sample
from workers.training.learner import Learner
from workers.training.loss import Term
from workers.training.ranks import Ranks

# Like those that drop old thinking, it writes an earlier reply otherwise than the last.
REWRITING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ '?' if loop.last and m.role == 'assistant' }}"
    "{{ m.content }}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def turns(*texts):
    return [{"role": "user" if n % 2 else "assistant", "content": text} for n, text in enumerate(texts)]


def pair(asked, chosen, rejected):
    return Problem(asked, [{"role": "user", "content": asked}], None, turns(*chosen), {}, turns(*rejected))


def with_ratios(policy, samples, ratios):
    """References from which the policy has risen by so much."""
    found = logprobs_by_sample(policy, samples)
    return [replace(s, reference=own.sum().item() - rise) for s, own, rise in zip(samples, found, ratios, strict=True)]


@pytest.mark.parametrize("length", [200, 1500])
def test_a_pairs_prompt_goes_through_the_model_once(make_policy, length):
    policy = make_policy()
    problems = [pair(letter * length, ["yes"], ["no, not so"]) for letter in "xyz"]
    rows, seen = render(problems, policy.renderer, "dpo", 2048).rows, []
    policy.model.get_input_embeddings().register_forward_hook(lambda _, given, __: seen.append(given[0].numel()))
    Learner(policy, Ranks()).backward(*dpo_terms(rows, 0.1))
    prompt = len(policy.renderer.prompt(problems[0].messages))
    assert 3 * length < sum(seen) <= 3 * (prompt + len("yes") + len("no, not so"))


def test_a_reply_of_several_samples_is_judged_as_their_sum(make_policy):
    policy = make_policy()
    policy.renderer.tokenizer.chat_template = REWRITING
    problems = [pair("one", ["a", "more", "b"], ["c"]), pair("two", ["d"], ["e"])]
    rows = render(problems, Renderer(policy.renderer.tokenizer), "dpo", 2048).rows
    assert [[sample.good for sample in row] for row in rows] == [[True, True, False], [True, False]]
    rows = [with_ratios(policy, rows[0], [1, 2, -1]), with_ratios(policy, rows[1], [0, 2])]
    metrics = Learner(policy, Ranks()).backward(*dpo_terms(rows, 0.5))
    loss = (math.log(1 + math.exp(-2)) + math.log(1 + math.exp(1))) / 2
    wanted = {"loss": loss, "rewards/margin": 0.5, "rewards/accuracy": 0.5, "rewards/chosen": 0.75}
    assert {name: metrics[name] for name in wanted} == pytest.approx(wanted, abs=1e-4)


def test_kto_takes_pairs_apart_and_gives_each_prompt_the_reply_of_another(make_policy):
    policy = make_policy()
    split = render([pair("one", ["A"], ["B"]), pair("two", ["C"], ["D" * 9])], policy.renderer, "kto", 32)
    assert [row[0].good for row in split.rows] == [True, False, True, False]
    decode = policy.renderer.tokenizer.decode
    assert [("one" in decode(s.tokens), decode(s.tokens[s.targets[0]])) for s in split.mismatched] == [
        *((True, "C"), (True, "D"), (False, "A"), (False, "B"))
    ]
    for rises, kl in (([1, 2, 3, -2], 1), ([-1, -1, 0, 1], 0)):
        assert estimate_kl(policy, Ranks(), with_ratios(policy, split.mismatched, rises)) == pytest.approx(kl, abs=1e-4)


@pytest.fixture
def trl(monkeypatch):
    """TRL sends a ping as a trainer is made, unless the Hub's client is offline."""
    for name in ("HF_HUB_DISABLE_TELEMETRY", "HF_HUB_OFFLINE"):
        monkeypatch.setenv(name, "1")
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", True)
    return pytest.importorskip("trl")


@pytest.mark.slow
@pytest.mark.parametrize(("loss", "sft_weight"), [("dpo", 0), ("dpo", 0.2), ("kto", 0)])
def test_the_loss_and_its_gradient_are_trls(trl, loss, sft_weight, make_policy, miniature, tmp_path):
    from datasets import Dataset
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from workers.models.policy import load_policy
    from workers.models.settings import ModelStageSettings

    policy = make_policy()
    base = load_policy(ModelStageSettings(model=miniature(), corpus=tmp_path, output_dir=tmp_path, device="cpu"))
    texts = [("Is it far?", "Quite near", "No"), ("Why so?", "Eh", "For no reason"), ("And you?", "Fine", "Gone off")]
    problems = [pair(asked, [good], [bad]) for asked, good, bad in texts]
    split = render(problems, policy.renderer, loss, 2048)

    def scored(samples):
        found = logprobs_by_sample(base, samples)
        return [replace(sample, reference=own.sum().item()) for sample, own in zip(samples, found, strict=True)]

    rows, learner = list(map(scored, split.rows)), Learner(policy, Ranks(), max_grad_norm=1e9)
    # So that the policy has drifted upwards, as KTO's reference point needs.
    for _ in range(4):
        learner.backward(Term([sample for row in rows for sample in row] + split.mismatched, cross_entropy))
        learner.step(1e-3)
    policy.save_adapter(tmp_path / "adapter")
    tokenizer = AutoTokenizer.from_pretrained(miniature())
    prompts = [tokenizer.apply_chat_template(p.messages, tokenize=False, add_generation_prompt=True) for p in problems]
    data = [
        {"prompt": text, "chosen": good, "rejected": bad} for text, (_, good, bad) in zip(prompts, texts, strict=True)
    ]
    model, reference = (AutoModelForCausalLM.from_pretrained(miniature()) for _ in range(2))
    model = PeftModel.from_pretrained(model, tmp_path / "adapter", is_trainable=True)
    settings = {"output_dir": tmp_path / "trl", "beta": 0.3, "use_cpu": True, "bf16": False, "report_to": "none"}
    settings |= {"gradient_checkpointing": False, "per_device_train_batch_size": len(rows)}
    if loss == "dpo":
        ours = learner.backward(*dpo_terms(rows, 0.3, sft_weight))
        settings |= {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, sft_weight]} if sft_weight else {}
        trainer = trl.DPOTrainer(model, reference, trl.DPOConfig(**settings), train_dataset=Dataset.from_list(data))
        examples = list(trainer.train_dataset)
    else:
        kl = estimate_kl(policy, Ranks(), scored(split.mismatched))
        assert kl > 0.01  # Or the reference point would go untested.
        ours = learner.backward(*kto_terms(rows, 0.3, kl, 1.5, 0.7)) | {"kl": kl}
        sides = [(row, side) for row in data for side in ("chosen", "rejected")]
        data = [{"prompt": row["prompt"], "completion": row[side], "label": side == "chosen"} for row, side in sides]
        config = trl.KTOConfig(**settings, desirable_weight=1.5, undesirable_weight=0.7)
        trainer = trl.KTOTrainer(model, reference, config, train_dataset=Dataset.from_list(data))
        # Which reply each prompt is mismatched with is arbitrary, and part of the batch.
        others = {tuple(row[0].tokens): s.tokens[s.targets[0] :] for row, s in zip(rows, split.mismatched, strict=True)}
        examples = [
            e | {"KL_completion_ids": others[*e["prompt_ids"], *e["completion_ids"]]} for e in trainer.train_dataset
        ]

    theirs = trainer.compute_loss(model.train(), trainer.data_collator(examples))
    theirs.backward()
    assert ours["loss"] == pytest.approx(theirs.item(), abs=1e-5)
    for name in {"rewards/chosen", "rewards/rejected", "logps/chosen", "kl"} & ours.keys():
        assert ours[name] == pytest.approx(trainer._metrics["train"][name][-1], abs=1e-4)
    trained = {name: weight for name, weight in model.base_model.model.named_parameters() if weight.grad is not None}
    assert trained.keys() == learner.parameters.keys()
    found, wanted = (torch.cat([own[name].grad.flatten() for name in trained]) for own in (learner.parameters, trained))
    assert (found - wanted).abs().max() < 1e-5
    assert (found - wanted).norm() < 1e-5 * wanted.norm()
