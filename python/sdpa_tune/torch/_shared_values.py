"""Caches whose values are the first dims of their keys' own memory."""

from torch import Tensor

from sdpa_tune._errors import UnsupportedError
from sdpa_tune.torch._operands import CacheInputs
from sdpa_tune.torch._options import Options

# Wider values than this are taken for latent attention.
_WIDEST_PLAIN_VALUES = 256


def with_latent_apart(inputs: CacheInputs, options: Options) -> CacheInputs:
    """As two tensors, if it is latent attention in one. Appending must not write two things to one place."""
    query, keys, values = inputs[:3]
    if keys.data_ptr() != values.data_ptr() or not (keys.dim() == 4 and _is_start(values, keys)):
        return inputs
    new_k, width = inputs.new_k, values.shape[3]
    if new_k is not None and inputs.rotary_cos is not None:
        raise UnsupportedError(
            "value_cache is a part of key_cache, so turned keys would be written over by the values; give "
            "the rotary part as key_cache, with query_latent, or turn the keys beforehand"
        )
    has_one_scale = options.k_scale == options.v_scale and _is_start(inputs.v_scales, inputs.k_scales)
    is_latent = _WIDEST_PLAIN_VALUES < width < keys.shape[3] <= width + _WIDEST_PLAIN_VALUES
    is_served = inputs.q_latent is None and query.dtype.itemsize == 2 and has_one_scale
    if is_latent and is_served and query.shape[-1:] == keys.shape[3:] and (new_k is None or new_k.dim() > 0):
        apart: CacheInputs = inputs._replace(
            q=query[..., width:],
            q_latent=query[..., :width],
            k=keys[..., width:],
            new_k=None if new_k is None else new_k[..., width:],
        )
        return apart
    if new_k is not None and not (has_one_scale and _is_start(inputs.new_v, new_k)):
        raise UnsupportedError(
            "value_cache is a part of key_cache, so they must get the same elements; give new_value as that "
            "part of new_key, and both the same scale"
        )
    return inputs


def _is_start(part: Tensor | None, whole: Tensor | None) -> bool:
    """Whether it is `whole[..., :n]` for some `n` above 0, or neither is given."""
    if part is None or whole is None:
        return part is whole
    if part.numel() == 0 or part.dim() != whole.dim() or part.shape[:-1] != whole.shape[:-1]:
        return False
    strides = zip(part.shape, part.stride(), whole.stride(), strict=True)
    is_alike = all(size == 1 or own == other for size, own, other in strides)
    return is_alike and part.data_ptr() == whole.data_ptr() and part.numel() <= whole.numel()
