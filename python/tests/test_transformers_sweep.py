"""A tiny model of every type in the installed `transformers`, beside its own eager attention."""

import os
import warnings
from itertools import pairwise, product

import pytest
import torch

from sdpa_tune import UnsupportedError
from sdpa_tune.torch import stats
from support import DEVICE

transformers = pytest.importorskip("transformers")
import tiny_models  # noqa: E402
from sdpa_tune.transformers import register  # noqa: E402

TYPES = tiny_models.model_types()
CHOSEN = list(TYPES)[:: int(os.environ.get("SDPA_TUNE_TEST_SWEEP_STEP", "1"))]
# Of those, how many must run on our kernels and be compared.
FLOOR = 0.55
CASES = ("unpadded", "padded", "weights", "cached")
# Their eager attention takes an additive mask for a boolean one and hides the wrong keys, so `sdpa` judges.
BROKEN_EAGER = ("nemotron3_5_asr", "nemotron_asr_streaming", "parakeet")


@torch.no_grad()
def results(model, case):
    """Every floating-point result by name, less the rows of padding."""
    given, real = tiny_models.inputs_of(model, padded=case == "padded")
    torch.manual_seed(0)
    if case == "cached":
        return dict(flattened("step", in_steps(model, given["input_ids"])))
    output = model(**given, **{"output_attentions": True} if case == "weights" else {})
    # An audio model tells which of its frames are real.
    frames = getattr(output, "attention_mask", None)
    real = frames.bool() if frames is not None and frames.dim() == 2 else real
    return {name: it[real] if it.shape[:2] == real.shape else it for name, it in flattened("output", output)}


def in_steps(model, tokens):
    """Starts a cache, and continues it by several tokens and by one."""
    cache, steps = {}, []
    for start, end in pairwise([0, 8, 11, 12]):
        real = torch.ones_like(tokens[:, :end])
        output = model(input_ids=tokens[:, start:end], attention_mask=real, use_cache=True, **cache)
        cache = {name: it for name, it in output.items() if isinstance(it, transformers.Cache)}
        steps.append(output[0])
    return steps


def flattened(name, value):
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        yield name, value
    elif isinstance(value, (dict, list, tuple)):
        for key, it in value.items() if isinstance(value, dict) else enumerate(value):
            yield from flattened(f"{name}.{key}", it)


def expected_results(build, cases):
    """By part and case. The towers of a multimodal model, which text does not reach, also run alone."""
    model = build()
    towers = [
        path
        for path, it in model.named_modules()
        if isinstance(it, transformers.PreTrainedModel)
        and it.config is not model.config
        and not hasattr(it.config, "vocab_size")
    ]
    expected = those_that_run(model, product(["", *towers], cases))
    # On the CPU first, as an index out of range would leave a GPU unusable. Then on a new model, as a run
    # changes some.
    return expected if DEVICE == "cpu" else those_that_run(build().to(DEVICE), expected)


def those_that_run(model, runs):
    expected, errors = {}, []
    for path, case in runs:
        try:
            found = results(model.get_submodule(path), case)
        except Exception as error:
            errors.append(error)
        else:
            if found and all(it.isfinite().all() for it in found.values()):
                expected[path, case] = found
    if not expected:
        raise errors[0] if errors else ValueError("no finite result")
    return expected


def compare(kind):
    """What became of a type. It raises if we differ from eager attention, or pass it over in silence."""
    if kind in tiny_models.TOO_SLOW:
        return "cannot be made quick"
    try:
        model_class, config = getattr(transformers, TYPES[kind]), tiny_models.tiny_config(kind)
        judge, cases = ("sdpa", CASES[:2]) if kind.startswith(BROKEN_EAGER) else ("eager", CASES)
        expected = expected_results(lambda: tiny_models.build(model_class, config, judge), cases)
    except Exception as error:
        return f"cannot be built or run tiny: {type(error).__name__}: {' '.join(str(error).split())[:150]}"
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        try:
            ours = tiny_models.build(model_class, config, register()).to(DEVICE)
        except UnsupportedError as refusal:
            said = str(refusal)
            assert said.startswith(model_class.__name__)
            assert "load it with attn_implementation=" in said
            return "refused"
    stats(reset=True)
    for (path, case), theirs in expected.items():
        found = results(ours.get_submodule(path), case)
        assert found.keys() == theirs.keys(), f"{path} {case}"
        for name, right in theirs.items():
            assert found[name].shape == right.shape, f"{path} {case} {name}"
            if right.numel():
                error, largest = (found[name] - right).abs().max().item(), right.abs().max().item()
                assert error <= 1e-3 * largest + 1e-6, f"{path} {case} {name}"
    if any("never calls an attention back end" in str(it.message) for it in said):
        assert stats().served == 0
        return "warned"
    return "served" if stats().served else "this input reaches no layer that calls a back end"


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    """`compare`, once for each type among all the processes of a run."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "sweep"
    folder.mkdir(exist_ok=True)

    def once(kind):
        note = folder / kind
        found = note.exists() and note.read_text()
        if not found:
            note.write_text(found := compare(kind))
        return found

    with pytest.MonkeyPatch.context() as patch:
        # Some configs would fetch those of their parts.
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        # Its convolutions round to TF32.
        patch.setattr(torch.backends.cudnn, "enabled", False)
        yield once


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", TYPES)
def test_a_model_equals_its_eager_self_or_is_refused(kind, outcome):
    if kind not in CHOSEN:
        pytest.skip("left out by SDPA_TUNE_TEST_SWEEP_STEP")
    if (found := outcome(kind)) not in ("served", "warned", "refused"):
        pytest.skip(found)


@pytest.mark.filterwarnings("ignore")
def test_most_types_are_really_compared(outcome):
    # Backwards, as other processes may still be on their way through the list.
    assert sum(outcome(kind) == "served" for kind in reversed(CHOSEN)) >= FLOOR * len(CHOSEN)
