//! A call on a cache or with functions, from tensors that have the table's four axes.

use toml::Table;

use super::{View, runs::declaring};
use crate::{
    error::{Result, ensure, error},
    files::toml_complaint,
    problem::{Call, Operand, Options, Problem},
};

/// The call that these keys spell.
pub fn problem_of(keys: Table) -> Result<Problem> {
    let call = keys.try_into::<Call>();
    call.map_err(|cause| error!(Invalid, "cannot read the call: {}", toml_complaint(&cause)))?.build()
}

/// `settings` has the keys that its tensors' shapes do not tell. A tensor is broadcast where it has size 1.
pub(super) fn problem_on_cache(settings: Table, tensors: &[(Operand, View)]) -> Result<Problem> {
    let (shape_of, rectangular) = (|wanted| shape_of(tensors, wanted), sized(settings, tensors)?);
    let [pages, _, page, _] = shape_of(Operand::K).unwrap_or_default();
    let columns = shape_of(Operand::PageTable).map(|[.., columns]| columns);
    let options = Options {
        cache: true,
        len_k: Some(columns.unwrap_or(1).saturating_mul(page)),
        pages: columns.and(Some(pages)),
        page: columns.and(Some(page)),
        sequences: shape_of(Operand::QueryOffsets).map(|[offsets, ..]| offsets.saturating_sub(1)),
        new_keys: shape_of(Operand::NewK).map(|[_, _, rows, _]| rows),
        rotary: shape_of(Operand::RotaryCos).map(|[_, _, positions, pairs]| [positions, 2 * pairs]),
        ..rectangular
    };
    laid_out(options, tensors)
}

/// Likewise, for a rectangular batch.
pub(super) fn problem_with_functions(settings: Table, tensors: &[(Operand, View)]) -> Result<Problem> {
    laid_out(sized(settings, tensors)?, tensors)
}

fn shape_of(tensors: &[(Operand, View)], wanted: Operand) -> Option<[usize; 4]> {
    let (_, view) = tensors.iter().find(|(operand, _)| *operand == wanted)?;
    view.shape[..].try_into().ok()
}

fn sized(settings: Table, tensors: &[(Operand, View)]) -> Result<Options> {
    let [Some(shape), Some([_, heads_k, len_k, _]), Some([_, heads_v, _, head_dim_v])] =
        [Operand::Q, Operand::K, Operand::V].map(|it| shape_of(tensors, it))
    else {
        return Err(error!(Invalid, "this call needs Q, K and V of four axes"));
    };
    let flagged: Vec<_> =
        tensors.iter().map(|(operand, _)| *operand).filter(|it| has_own_flag(*it)).collect();
    let [heads_k, heads_v, len_k, head_dim_v] = [heads_k, heads_v, len_k, head_dim_v].map(Some);
    Ok(Options { shape, heads_k, heads_v, len_k, head_dim_v, ..declaring(settings, &flagged)? })
}

fn laid_out(options: Options, tensors: &[(Operand, View)]) -> Result<Problem> {
    let mut call = Call::from(options);
    for (operand, view) in tensors.iter().filter(|(operand, _)| *operand != Operand::Schedule) {
        let (wanted, spec) = (operand.shape(&options), operand.spec());
        // Only what has a number for each head may be broadcast, and the lists of a block mask.
        let fits = |(&size, &full): (&usize, &usize)| {
            size == full || size == 1 && spec.is_strided && (spec.is_per_head() || spec.is_of_functions)
        };
        ensure!(
            view.shape.len() == 4 && view.shape.iter().zip(&wanted).all(fits),
            Invalid,
            "{} is {:?}, and the other tensors make it {wanted:?}; make them agree",
            operand.name(),
            view.shape
        );
        if spec.is_strided {
            call.strides.insert(
                *operand,
                std::array::from_fn(|axis| if view.shape[axis] == 1 { 0 } else { view.strides[axis] }),
            );
            call.alignment.insert(*operand, view.address);
        }
    }
    call.build()
}

/// The others are declared by their sizes.
fn has_own_flag(operand: Operand) -> bool {
    use Operand::{NewK, NewV, PageTable, QueryOffsets, RotaryCos, RotarySin};
    ![NewK, NewV, PageTable, QueryOffsets, RotaryCos, RotarySin].contains(&operand)
        && !operand.spec().is_of_functions
}
