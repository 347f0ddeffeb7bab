"""What `models.py` times: models with real widths and random weights in bf16, and a step of work on each."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

import diffusion
import peers
from results import OURS
from sdpa_tune.torch import patch
from sdpa_tune.transformers import register
from timing import Call
from workloads import offsets_of, spread_lengths

DTYPE = torch.bfloat16
VARLEN = "varlen"
# A step returns the outputs of about this many tokens, so that they add nothing to its memory.
SAMPLED_TOKENS = 256

# Entering it switches the attention and sets up one step, neither of which is timed.
Side = Callable[[], AbstractContextManager[Call]]


class Job(ABC):
    @abstractmethod
    def sides(self, device: str) -> dict[str, Side]:
        """The baseline and then ours, by name, on the same weights and inputs."""


class Model(NamedTuple):
    name: str
    kind: str
    # As published.
    config: dict[str, Any]
    layers: int

    def build(self, auto_class: Any, device: str) -> Any:
        # The vocabulary shrinks with the layers, so that the output layer keeps its share of a step.
        vocabulary = self.config["vocab_size"] * self.layers // self.config["num_hidden_layers"]
        cut = {"num_hidden_layers": self.layers, "vocab_size": -(-vocabulary // 128) * 128}
        config = transformers.AutoConfig.for_model(self.kind, **self.config | cut)
        with torch.device(device):
            return auto_class.from_config(config, dtype=DTYPE)

    def __str__(self) -> str:
        return f"{self.name}, {self.layers} of {self.config['num_hidden_layers']} layers"


@dataclass(frozen=True)
class Tokens:
    """Rows of equal length, unless `shortest` is given."""

    rows: int
    length: int
    shortest: int = 0

    def inputs(self, vocabulary: int, device: str) -> dict[str, Any]:
        """Padding is on the right."""
        lengths = torch.linspace(self.length, self.shortest or self.length, self.rows, device=device).round()
        return {
            "input_ids": torch.randint(1, vocabulary, (self.rows, self.length), device=device),
            "attention_mask": (torch.arange(self.length, device=device) < lengths[:, None]).long(),
        }

    def __str__(self) -> str:
        padded = f"{self.shortest:,} to " if self.shortest else ""
        return f"{self.rows} × {padded}{self.length:,} tokens"


@dataclass(frozen=True)
class Documents:
    """One packed row."""

    tokens: int
    shortest: int
    longest: int

    def lengths(self) -> list[int]:
        lengths: list[int] = []
        for length in spread_lengths(self.tokens // self.shortest + 1, self.shortest, self.longest):
            lengths.append(min(length, self.tokens - sum(lengths)))
        return [it for it in lengths if it]

    def inputs(self, vocabulary: int, device: str) -> dict[str, Any]:
        """As `DataCollatorWithFlattening` makes them."""
        lengths = self.lengths()
        return {
            "input_ids": torch.randint(1, vocabulary, (1, self.tokens), device=device),
            "position_ids": torch.cat([torch.arange(it) for it in lengths]).unsqueeze(0).to(device),
            **{f"cu_seq_lens_{axis}": offsets_of(lengths, device) for axis in "qk"},
            **{f"max_length_{axis}": max(lengths) for axis in "qk"},
        }

    def __str__(self) -> str:
        return f"{self.tokens:,} tokens in {len(self.lengths())} documents"


@dataclass(frozen=True)
class Training(Job):
    model: Model
    batch: Tokens | Documents
    # In place of the model's default back end.
    baseline: str | None = None

    def sides(self, device: str) -> dict[str, Side]:
        model = self.model.build(transformers.AutoModelForCausalLM, device).train()
        inputs = self.batch.inputs(model.config.vocab_size, device)
        ids, places, weights = inputs["input_ids"], _sampled_places(inputs), list(model.parameters())
        # Neither padding nor a document's first token is predicted.
        labels = ids.masked_fill(inputs.get("attention_mask", inputs.get("position_ids")) == 0, -100)
        _fix_routing(model, ids.numel())

        def step() -> list[Tensor]:
            output = model(**inputs, labels=labels, use_cache=False)
            loss, logits = output.loss, output.logits.detach().flatten(0, 1)[places]
            del output
            # The gradients of some vectors, such as the keys' bias, are mostly rounding.
            return [logits, *(it for it in torch.autograd.grad(loss, weights) if it.dim() > 1)]

        return _back_ends(model, lambda: step, self.baseline)

    def __str__(self) -> str:
        return f"{self.model}: forward and backward on {self.batch}"


@dataclass(frozen=True)
class Encoding(Job):
    model: Model
    batch: Tokens

    def sides(self, device: str) -> dict[str, Side]:
        model = self.model.build(transformers.AutoModel, device).eval()
        inputs = self.batch.inputs(model.config.vocab_size, device)
        places = _sampled_places(inputs)

        def step() -> list[Tensor]:
            with torch.no_grad():
                return [model(**inputs).last_hidden_state.flatten(0, 1)[places]]

        return _back_ends(model, lambda: step)

    def __str__(self) -> str:
        return f"{self.model}: forward on {self.batch}"


@dataclass(frozen=True)
class Generation(Job):
    """`generate`, not compiled, on a cache that holds the prompts already."""

    model: Model
    prompts: Tokens
    # The length of a static cache. With none, the cache is dynamic.
    room: int = 0
    steps: int = 16

    def sides(self, device: str) -> dict[str, Side]:
        model = self.model.build(transformers.AutoModelForCausalLM, device).eval()
        vocabulary = model.config.vocab_size
        ids, real = (it.flip(1) for it in self.prompts.inputs(vocabulary, device).values())
        # Both sides must pick the same tokens, which rounding would not let them do.
        script = torch.randn(self.steps, len(ids), vocabulary, device=device)
        scripted = transformers.LogitsProcessorList(
            [lambda so_far, _: script[so_far.shape[1] - ids.shape[1]]]
        )

        def generate(cache: Any, known: int, steps: int) -> list[Tensor]:
            output = model.generate(
                ids[:, :known],
                attention_mask=real[:, :known],
                past_key_values=cache,
                max_new_tokens=steps,
                logits_processor=scripted,
                disable_compile=True,
                output_logits=True,
                return_dict_in_generate=True,
            )
            return list(output.logits)

        def read_prompts() -> Call:
            if self.room:
                cache = transformers.StaticCache(config=model.config, max_cache_len=self.room)
            else:
                cache = transformers.DynamicCache(config=model.config)
            generate(cache, ids.shape[1] - 1, steps=1)
            return partial(generate, cache, ids.shape[1], self.steps)

        return _back_ends(model, read_prompts)

    def __str__(self) -> str:
        cache = f"a static cache of {self.room:,}" if self.room else "a dynamic cache"
        return f"{self.model}: {self.steps} steps after {self.prompts}, on {cache}"


@dataclass(frozen=True)
class Denoising(Job):
    name: str
    blocks: int
    published_blocks: int
    width: int
    heads: int
    inner_width: int
    tokens: int
    # For cross-attention.
    text_tokens: int = 0

    def sides(self, device: str) -> dict[str, Side]:
        sizes = (self.width, self.heads, self.inner_width, self.text_tokens > 0)
        with torch.device(device):
            blocks = [diffusion.Block(*sizes).to(DTYPE) for _ in range(self.blocks)]
            turns = diffusion.rotary_turns(self.tokens, self.width // self.heads)
            noise, timestep, text = (
                torch.randn(1, count, self.width, dtype=DTYPE) for count in (self.tokens, 1, self.text_tokens)
            )

        def step() -> list[Tensor]:
            tokens = noise
            with torch.no_grad():
                for block in blocks:
                    tokens = block(tokens, timestep, text, turns)
            return [tokens]

        @contextmanager
        def patched() -> Iterator[Call]:
            with patch():
                yield step

        return {"PyTorch": lambda: nullcontext(step), OURS: patched}

    def __str__(self) -> str:
        model = f"A DiT as wide as {self.name}, {self.blocks} of {self.published_blocks} blocks"
        return f"{model}: a denoising step on {self.tokens:,} tokens"


def _back_ends(model: Any, set_up: Callable[[], Call], baseline: str | None = None) -> dict[str, Side]:
    @contextmanager
    def side(back_end: str) -> Iterator[Call]:
        model.set_attn_implementation(back_end)
        yield set_up()

    # With no mask function of its own, it is given no mask.
    transformers.AttentionInterface.register(VARLEN, _by_varlen)
    baseline = baseline or model.config._attn_implementation
    return {baseline: partial(side, baseline), OURS: partial(side, register())}


def _by_varlen(
    layer: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: None, **given: Any
) -> tuple[Tensor, None]:
    """PyTorch's varlen attention as a back end, for one packed and causal row."""
    inputs = (it.squeeze(0).transpose(0, 1) for it in (query, key, value))
    packing = (given[it] for it in ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"))
    out = peers.pytorch_varlen()(*inputs, *packing, scale=given["scaling"], window_size=(-1, 0))
    return out.unsqueeze(0), None


def _sampled_places(inputs: dict[str, Any]) -> Tensor:
    """Of real tokens, counted through all rows. What padding yields differs between back ends."""
    places: Tensor = inputs.get("attention_mask", inputs["input_ids"]).flatten().nonzero().flatten()
    return places[:: max(len(places) // SAMPLED_TOKENS, 1)]


def _fix_routing(model: Any, tokens: int) -> None:
    """Routers read fixed noise. Or else rounding would send some tokens to other experts on each side."""
    for name, module in model.named_modules():
        if name.endswith(".router"):
            noise = torch.randn(tokens, model.config.hidden_size, dtype=DTYPE, device=model.device)
            module.register_forward_pre_hook(lambda _, inputs, noise=noise: noise.view_as(inputs[0]))


def _config(
    layers: int, width: int, inner_width: int, heads: int, vocabulary: int, **more: Any
) -> dict[str, Any]:
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": inner_width}
    return sizes | {"num_attention_heads": heads, "vocab_size": vocabulary} | more


_grouped = partial(_config, num_key_value_heads=8)
QWEN3 = Model("Qwen3-8B", "qwen3", _grouped(36, 4096, 12288, 32, 151936, head_dim=128), layers=2)
BERT = Model("BERT-large", "bert", _config(24, 1024, 4096, 16, 30522), layers=24)
# These two keep one period of their windowed and full layers.
GPT_OSS = Model(
    "gpt-oss-20b",
    "gpt_oss",
    _grouped(24, 2880, 2880, 64, 201088, head_dim=64, sliding_window=128, num_local_experts=32),
    layers=2,
)
GEMMA3 = Model(
    "Gemma 3 12B",
    "gemma3_text",
    _grouped(48, 3840, 15360, 16, 262208, head_dim=256, sliding_window=1024),
    layers=6,
)
# Deeper, as a step of `generate` has a cost of its own on the host.
_DECODING = Generation(QWEN3._replace(layers=8), Tokens(8, 2048, shortest=512))
_PACKED = Training(QWEN3, Documents(16384, 256, 4096))

JOBS: dict[str, Job] = {
    "dense/qwen3-4k": Training(QWEN3, Tokens(4, 4096)),
    "dense/qwen3-32k": Training(QWEN3, Tokens(1, 32768)),
    "padded/qwen3": Training(QWEN3, Tokens(4, 4096, shortest=1024)),
    "padded/bert": Encoding(BERT, Tokens(64, 512, shortest=64)),
    "packed/qwen3": _PACKED,
    "packed/qwen3-varlen": replace(_PACKED, baseline=VARLEN),
    "windowed/gpt-oss": Training(GPT_OSS, Tokens(1, 4096)),
    "windowed/gemma3": Training(GEMMA3, Tokens(1, 8192)),
    "diffusion/image": Denoising("FLUX.1", 8, 57, width=3072, heads=24, inner_width=12288, tokens=4608),
    "diffusion/video": Denoising(
        "Wan 2.1 1.3B", 4, 30, width=1536, heads=12, inner_width=8960, tokens=32760, text_tokens=512
    ),
    "generation/static": replace(_DECODING, room=8192),
    "generation/dynamic": _DECODING,
    "generation/dynamic-single": replace(_DECODING, prompts=Tokens(1, 2048)),
}
