"""The back end for `transformers` inside `context_parallel`, on two ranks of the CPU."""

from datetime import timedelta
from unittest.mock import Mock, patch

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import simulator
from sdpa_tune import UnsupportedError
from sdpa_tune.torch import stats
from support import assert_same

pytest.importorskip("transformers")
from test_distributed import RANKS, sharded  # noqa: E402
from tiny_models import pair  # noqa: E402


@torch.no_grad()
def run_rank(rank, store):
    def run(model, **options):
        options = {"attention_mask": torch.ones_like(tokens), "use_cache": False} | options
        return model(tokens, position_ids=positions, **options).last_hidden_state

    simulator.install()
    dist.init_process_group("gloo", store.as_uri(), timedelta(seconds=100), RANKS, rank)
    (encoder, eager), (decoder, _), (with_sinks, _) = (
        pair("llama", is_causal=False),
        pair("llama"),
        pair("gpt_oss"),
    )
    tokens, positions = torch.arange(8, 32).view(2, 12), torch.arange(12).repeat(2, 1)
    whole = run(eager)
    # PyTorch has no ring for the CPU's fused kernel.
    with sdpa_kernel(SDPBackend.MATH), sharded(tokens, positions, whole, dim=1):
        assert_same(run(encoder), whole)
        # Nor can it run a causal call there, so this only shows what the ring is given.
        ring = Mock(__module__=F.scaled_dot_product_attention.__module__, side_effect=lambda q, *_, **__: q)
        with patch.object(F, "scaled_dot_product_attention", ring):
            run(decoder)
        assert [it.args[3:] for it in ring.call_args_list] == [(None, 0.0, True)] * 2
        assert stats().served == 0
        for model, options in ((with_sinks, {}), (decoder, {"output_attentions": True})):
            with pytest.raises(UnsupportedError, match="Attention needs a mask.*context_parallel"):
                run(model, **options)
    dist.destroy_process_group()


@pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")
@pytest.mark.usefixtures("lenient")
def test_a_model_sees_every_ranks_keys_or_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(run_rank, (tmp_path / "store",), RANKS)
