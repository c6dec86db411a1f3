from unittest.mock import patch

import pytest
from transformers import AutoModelForCausalLM

from workers.models.miniature import build_miniature
from workers.stage.errors import StageError


def test_no_kernel_is_taken_from_the_hub(make_policy):
    with patch.object(AutoModelForCausalLM, "from_pretrained", wraps=AutoModelForCausalLM.from_pretrained) as load:
        make_policy()
    assert load.call_args.kwargs["use_kernels"] is False


def test_a_model_with_no_key_value_cache_is_refused(make_policy, tmp_path):
    build_miniature("mamba", tmp_path / "model")
    with pytest.raises(StageError, match="a mamba model, which has no key-value cache"):
        make_policy(model=tmp_path / "model")
