"""`attention_with_cache`."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from sdpa_tune._errors import InvalidInputError, UnsupportedError
from sdpa_tune.torch import _cache_planning, _calls, _checks, _family, _invariance, _stats
from sdpa_tune.torch._arguments import read_chunk, read_scale, read_window
from sdpa_tune.torch._attend import ROUNDS_TO_ZERO, autocast_dtype, check_dropout
from sdpa_tune.torch._internals import is_any_autocast_enabled
from sdpa_tune.torch._operands import CACHE_INPUTS, CacheInputs, schema
from sdpa_tune.torch._options import OPERATOR_TAGS, OPTIONS_SCHEMA, Options, options_from
from sdpa_tune.torch._packed import read_length
from sdpa_tune.torch._shared_values import with_latent_apart
from sdpa_tune.torch._tracing import is_plain


def attention_with_cache(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    key_lengths: Tensor | None = None,
    *,
    page_table: Tensor | None = None,
    key_starts: Tensor | None = None,
    query_offsets: Tensor | None = None,
    query_lengths: Tensor | None = None,
    max_query_length: int | None = None,
    max_key_length: int | None = None,
    query_latent: Tensor | None = None,
    new_key: Tensor | None = None,
    new_value: Tensor | None = None,
    new_offsets: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    rotary_interleaved: bool = False,
    rotary_positions: Tensor | None = None,
    schedule: Tensor | None = None,
    is_causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    chunk: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    q_scale: float | Tensor = 1.0,
    k_scale: float | Tensor = 1.0,
    v_scale: float | Tensor = 1.0,
    dropout_p: float = 0.0,
    return_lse: bool = False,
    return_max_scores: bool = False,
) -> Any:
    """Attention of any mix of prompts and single steps on a paged or contiguous cache. It has no gradients.

    Lengths, offsets and tables are int32 or int64 on the query's device, and are read only there. So one CUDA
    graph serves any batch within these tensors' shapes. Tensors may have any strides, and the cache is never
    copied. Each sequence's last query is aligned with its last key. The arguments not named here are those of
    `attention`.

    Args:
        query: (batch, rows, heads, dim), or with `query_offsets` (tokens, heads, dim). On a cache of
            `float8_e4m3fn` it may be that too. The output and new keys are then bfloat16.
        key_cache: (pages, keys of a page, heads, dim). With no `page_table`, each sequence has one page. It
            may be float8, and then stands for its elements times `k_scale`.
        key_lengths: how many keys each sequence has before the call. The default is all that it has room for.
            If one has more than room, all results are NaN. With a negative one it has none, and gets none.
        page_table: (sequences, pages): where each one's keys are. Entries past its last key, or wholly before
            its window, are never followed. A query that sees a page outside the cache gets NaN.
        key_starts: where each sequence's keys start, as after left padding. `key_lengths` include that.
        query_latent: makes this latent attention (MLA), whose scores are `query @ key.mT + query_latent @
            value.mT`. If the values are the first 257 or more dims of the keys' own memory, it is implied,
            and those dims of `new_key` are not read.
        new_key: written behind each sequence's keys first, and attended to. It is (sequences, rows, heads,
            dim) in the query's dtype, or with `new_offsets` (tokens, heads, dim). `key_lengths` stay as they
            are. A float8 cache gets it divided by its scale.
        rotary_cos: (positions, pairs), in the query's dtype or float32. It turns the first `2 * pairs` dims
            of `new_key` and `query`. A key's position is its place in the cache, or counts from
            `rotary_positions`. Under a rule, query `i` has that of new key `i`, and otherwise the first's.
        rotary_interleaved: neighbouring dims are pairs, and not dim `i` and dim `i + pairs`.
        schedule: from `make_schedule`. It spares the call dividing its work. Give both the same
            `max_query_length`.

    Returns:
        The output, contiguous. If more is asked for, a tuple with the log-sum-exp, (batch, heads, rows) or
        (heads, tokens), and the largest scores, (sequences, heads).
    """
    for one, other, names in (
        (new_key, new_value, "new_key and new_value"),
        (rotary_cos, rotary_sin, "rotary_cos and rotary_sin"),
    ):
        if (one is None) != (other is None):
            raise InvalidInputError(f"only one of {names} is given; give both, or neither")
    reason = _checks.obstacle(query, key_cache, value_cache, None)
    q_scale, q_scales = read_scale(q_scale, query)
    (k_scale, k_scales), (v_scale, v_scales) = read_scale(k_scale, query), read_scale(v_scale, query)
    if key_cache.dtype not in _checks.FP8 and (k_scale, v_scale) != (1, 1):
        raise InvalidInputError(f"k_scale and v_scale are for a float8 cache, and it is {key_cache.dtype}")
    check_dropout(dropout_p)
    inputs = CacheInputs(
        query,
        key_cache,
        value_cache,
        key_lengths=key_lengths,
        query_lengths=query_lengths,
        query_offsets=query_offsets,
        seed=torch.randint(1 << 62, (2,), device=query.device) if dropout_p > ROUNDS_TO_ZERO else None,
        sinks=sinks,
        alibi_slopes=alibi_slopes,
        q_scales=q_scales,
        k_scales=k_scales,
        v_scales=v_scales,
        page_table=page_table,
        key_starts=key_starts,
        q_latent=query_latent,
        new_k=new_key,
        new_v=new_value,
        new_offsets=new_offsets,
        rotary_cos=rotary_cos,
        rotary_sin=rotary_sin,
        rotary_positions=rotary_positions,
        schedule=schedule,
    )
    given = [(name, it) for name, it in zip(CACHE_INPUTS, inputs, strict=True) if it is not None]
    for name, tensor in given[3:]:
        reason = reason or _checks.form_obstacle(name, tensor)
    if reason is not None:
        raise UnsupportedError(f"a tensor is {reason}, which sdpa-tune does not serve")
    if is_any_autocast_enabled() and (dtype := autocast_dtype(query)) is not None:
        # A cache cannot be cast, so its dtype wins.
        inputs = _with_rows_in(dtype if key_cache.dtype in _checks.FP8 else key_cache.dtype, inputs)
    options = Options(
        causal="bottom_right" if is_causal else None,
        scale=None if scale is None else float(scale),
        dropout=float(dropout_p),
        family=_family.forced,
        q_scale=q_scale,
        k_scale=k_scale,
        v_scale=v_scale,
        diagonal="bottom_right",
        window=None if window is None else read_window(window),
        chunk=None if chunk is None else read_chunk(chunk),
        softcap=None if softcap is None else float(softcap),
        max_len_q=read_length("query", max_query_length),
        max_len_k=read_length("key", max_key_length),
        lse=bool(return_lse),
        max_scores=bool(return_max_scores),
    )
    if is_plain(*inputs):
        results = _run(inputs, options, bool(rotary_interleaved))
        if new_key is not None:
            torch.autograd.graph.increment_version((key_cache, value_cache))
    else:
        operator = _attend if new_key is None else _append_and_attend
        with torch.no_grad():
            results = operator(*inputs, bool(rotary_interleaved), *options)
        results = results[: 1 + options.lse + options.max_scores]
    trained = [it for _, it in given if it.requires_grad] if torch.is_grad_enabled() else []
    out = _without_gradient(results[0], *trained) if trained else results[0]
    return (out, *results[1:]) if len(results) > 1 else out


def _with_rows_in(dtype: torch.dtype, inputs: CacheInputs) -> CacheInputs:
    rows = {name: getattr(inputs, name) for name in ("q", "q_latent", "new_k", "new_v")}
    cast: CacheInputs = inputs._replace(**{name: it.to(dtype) for name, it in rows.items() if it is not None})
    return cast


class _WithoutGradient(torch.autograd.Function):
    """A model may be served with gradients enabled. It must not be trained as if attention had none."""

    @staticmethod
    def forward(out: Tensor, *trained: Tensor) -> Tensor:
        return out.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> NoReturn:
        raise UnsupportedError(
            "a call on a cache has no gradients; train with `attention`, or serve under torch.no_grad()"
        )


_without_gradient: Any = _WithoutGradient.apply


def _run(inputs: CacheInputs, options: Options, interleaved: bool) -> Sequence[Tensor]:
    inputs, options = with_latent_apart(inputs, options), _invariance.applied(options)
    results: Sequence[Tensor] = _calls.planned(_cache_planning.plan, inputs, options, interleaved)(inputs)
    _stats.served += 1
    return results


def _read(arguments: Sequence[Any]) -> tuple[CacheInputs, Options, bool]:
    return CacheInputs(*arguments[: len(CACHE_INPUTS)]), options_from(arguments), arguments[len(CACHE_INPUTS)]


def _as_three(results: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """PyTorch cannot compile an operator that changes its arguments and returns a list."""
    return (*results, *(results[0].new_empty(0) for _ in range(3 - len(results))))


def _real(*arguments: Any) -> tuple[Tensor, ...]:
    return _as_three(_run(*_read(arguments)))


def _fake(*arguments: Any) -> tuple[Tensor, ...]:
    inputs, options, _ = _read(arguments)
    _cache_planning.check(inputs)
    if inputs.new_k is not None:
        # Inductor takes a symbolic offset of a view that is written to for 0. This makes each a constant.
        for cache in (inputs.k, inputs.v):
            for number in (*cache.shape, *cache.stride(), cache.storage_offset()):
                int(number)
    wanted = _cache_planning.results(inputs, options).values()
    return _as_three([inputs.q.new_empty(it.shape, dtype=it.dtype) for it in wanted])


def _define(name: str, tensors: str) -> Any:
    signature = f"({tensors}, bool interleaved, {OPTIONS_SCHEMA}) -> (Tensor, Tensor, Tensor)"
    _library.define(name + signature, tags=OPERATOR_TAGS)
    _library.impl(name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"sdpa_tune::{name}", _fake, lib=_library)
    return getattr(torch.ops.sdpa_tune, name).default


_library = torch.library.Library("sdpa_tune", "FRAGMENT")
_attend = _define("attention_with_cache", schema(CACHE_INPUTS))
_append_and_attend = _define(
    "append_and_attend", schema(CACHE_INPUTS).replace("Tensor k, Tensor v", "Tensor(a!) k, Tensor(b!) v")
)
