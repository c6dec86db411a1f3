from contextlib import contextmanager
from unittest.mock import patch

import pytest

from tests.workers.inference.trial import copy_as_base, run_trial


@contextmanager
def _watched():
    from workers.sampling.transformers_sampler import TransformersSampler

    asked, sample = [], TransformersSampler.sample

    def watch(self, requests, temperature):
        asked.extend((tuple(request.prompt), request.max_tokens) for request in requests)
        return sample(self, requests, temperature)

    with patch.object(TransformersSampler, "sample", watch):
        yield asked


@pytest.fixture
def asked():
    """The token ids and the limit of every request that reaches the sampler."""
    with _watched() as asked:
        yield asked


@pytest.fixture(scope="session")
def trained(miniature, tmp_path_factory):
    """The best/ of a trial with these options, and what its evaluation asked the sampler. Each is trained once."""
    known = {}

    def get(**options):
        if (key := str(options)) not in known:
            folder = tmp_path_factory.mktemp("trial")
            with _watched() as asked:
                known[key] = run_trial(folder, copy_as_base(miniature("qwen3"), folder / "base"), **options), asked
        return known[key]

    return get


@pytest.fixture
def best(trained):
    return trained(merges=True)[0]
