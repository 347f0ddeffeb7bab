//! 8-bit Q, K and V, and 16-bit ones that are rounded to that on the way in.

use super::{Case, DECODING, RAGGED, Sizes, masks, spiked};
use crate::{
    arch::Arch,
    error::Result,
    kernels::Config,
    problem::{
        Causal::{BottomRight, TopLeft},
        DType::{Bf16, Bool, F16},
        Operand::{K, KScales, Q, QScales, Sinks, V},
        ProblemBuilder,
    },
    verify::case::Storage,
};

/// Three stretches.
const LONG: Sizes = Sizes { heads: 2, len_q: 131, len_k: 2400, ..RAGGED };

fn with_dim(case: Case, dim: usize) -> Case {
    case.set(|it| it.shape[3] = dim)
}

fn one_entry(case: Case) -> Case {
    case.set(|it| it.shape[0] = 1)
}

/// Its blocks are hidden, partly hidden or clear, and no tile sees the middle stretch.
fn banded(case: Case) -> Case {
    let keeps = |[.., query, key]: [u32; 4]| {
        !(1030..2316).contains(&key) && (key > 100 || (query + key) % 3 == 0) && query != 5
    };
    masks::marked(case, 0.0, keeps).change(|it| it.mask(Bool))
}

pub fn cases() -> Vec<Case> {
    let (usual, long) = (|name| RAGGED.case(name), |name| one_entry(LONG.case(name)));
    let causal = |case: Case| case.change(|it| it.causal(BottomRight));
    let scaled = |case: Case| case.change(|it| it.q_scales().k_scales().v_scales());
    let by_first_column = |case: Case, of_key: fn(u32) -> f32| {
        case.filled(Q, |[.., column], normal| if column == 0 { 8.0 } else { 0.25 * normal })
            .filled(K, move |[.., key, column], normal| if column == 0 { of_key(key) } else { normal })
    };
    let flat =
        |case: Case| case.filled(Q, |_, normal| 0.2 * normal).filled(V, |_, normal| 1.0 + 0.2 * normal);
    let cases = [
        usual("plain").disturbed_too(),
        DECODING.case("plain"),
        scaled(usual("scales")),
        scaled(usual("scale_of_zero")).filled(QScales, |_, _| 0.0),
        scaled(usual("softcap")).filled(KScales, |_, _| 3.0).change(|it| it.softcap(5.0)),
        usual("fp16_key_lengths").set(|it| it.dtype = F16).with_key_lengths(&[200, 0]),
        usual("window_alibi_sinks").change(|it| it.causal(TopLeft).window(70, 0).alibi().sinks()),
        usual("bias").change(|it| it.mask(Bf16)),
        usual("nan_query").filled(Q, |[.., query, _], normal| if query == 9 { f32::NAN } else { normal }),
        spiked(usual("spikes")),
        usual("off_by_1").stored(&[Q], Storage { offset: 1, ..Storage::CONTIGUOUS }),
        causal(long("causal")),
        with_dim(causal(long("d128_")), 128),
        with_dim(causal(long("d256_")), 256).set(|it| it.len_k = Some(1200)),
        with_dim(usual("d80_48"), 80).change(|it| it.head_dim_v(48)),
        banded(long("banded")),
        flat(long("flat_with_values_of_mean_1")).set(|it| (it.shape[1], it.len_k) = (1, Some(9000))),
        by_first_column(long("rising"), |key| key as f32 / 90.0),
        by_first_column(long("falling"), |key| key as f32 / -90.0),
        // The others weigh too little for E4M3 beside the first, and are a thirtieth of the sum.
        by_first_column(long("peaked"), |key| if key == 0 { 12.0 } else { 0.0 })
            .filled(V, |[.., key, _], normal| if key == 0 { normal } else { 8.0 + normal }),
        causal(usual("packed")).with_sequences(&[[140, 1200], [0, 5], [1, 0], [200, 200], [7, 3]]),
        scaled(causal(usual("paged"))).on_cache(16, &[[135, 1300], [1, 2400], [1, 0], [5, 17]]),
        causal(usual("contiguous_cache")).on_cache(0, &[[135, 200], [3, 90]]).change(|it| it.append(2)),
        causal(usual("pages_of_1")).on_cache(1, &[[135, 200], [3, 90]]),
    ];
    cases.map(|case| case.change(|it| it.fp8(0.9, 1.2, 0.5))).into()
}

/// No case is large enough for the rule of thumb to round it.
pub fn quantised(arch: Arch) -> Result<Vec<(Case, Config)>> {
    let long = |name| LONG.case(name);
    // Each stretch has a size of its own, and the keys have a mean that would swamp their differences.
    let uneven = |case: Case| {
        case.filled(K, |[.., key, column], normal| column as f32 % 3.0 + normal / (1 + key / 1152) as f32)
            .filled(V, |[.., key, _], normal| normal * [1e4, 3e3, 3e4][key as usize / 1152])
    };
    let cases = [
        long("plain"),
        uneven(long("uneven")),
        long("zeros").filled(Q, |_, _| 0.0).filled(V, |[.., key, _], normal| f32::from(key > 1500) * normal),
        one_entry(long("two_stretches_of_queries"))
            .set(|it| (it.shape[1], it.shape[2], it.len_k) = (1, 1200, Some(1200)))
            .filled(Q, |[.., query, _], normal| if query < 1152 { normal } else { 0.2 * normal }),
        uneven(long("sinks_causal"))
            .change(|it| it.sinks().causal(BottomRight))
            .filled(Sinks, |_, it| 7.0 + it),
        with_dim(RAGGED.case("d80_fp16"), 80)
            .set(|it| it.dtype = F16)
            .stored(&[Q, K, V], Storage::ordered([0, 2, 1, 3])),
    ];
    let config: Config =
        "hopper block_q=128 block_k=64 stages=3 q_stages=2 o_shared pingpong chain quantise".parse()?;
    let allowed = cases.into_iter().filter(|_| arch == Arch::SM_90).map(|case| {
        let name = format!("fp8::quantised::{}", case.name);
        (case.change(ProblemBuilder::allow_fp8).named(name), config.clone())
    });
    Ok(allowed.collect())
}
