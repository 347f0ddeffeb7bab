//! A call on a cache, from tensors that have the table's four axes.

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
    let shape_of = |wanted| {
        let view = tensors.iter().find(|(operand, _)| *operand == wanted).map(|(_, view)| view)?;
        <[usize; 4]>::try_from(&view.shape[..]).ok()
    };
    let [Some(shape), Some([pages, heads_k, page, _]), Some([_, heads_v, _, head_dim_v])] =
        [Operand::Q, Operand::K, Operand::V].map(shape_of)
    else {
        return Err(error!(Invalid, "a call on a cache needs Q, K and V of four axes"));
    };
    let columns = shape_of(Operand::PageTable).map(|[.., columns]| columns);
    let flagged: Vec<_> =
        tensors.iter().map(|(operand, _)| *operand).filter(|it| has_own_flag(*it)).collect();
    let options = Options {
        shape,
        cache: true,
        heads_k: Some(heads_k),
        heads_v: Some(heads_v),
        head_dim_v: Some(head_dim_v),
        len_k: Some(columns.unwrap_or(1).saturating_mul(page)),
        pages: columns.and(Some(pages)),
        page: columns.and(Some(page)),
        sequences: shape_of(Operand::QueryOffsets).map(|[offsets, ..]| offsets.saturating_sub(1)),
        new_keys: shape_of(Operand::NewK).map(|[_, _, rows, _]| rows),
        rotary: shape_of(Operand::RotaryCos).map(|[_, _, positions, pairs]| [positions, 2 * pairs]),
        ..declaring(settings, &flagged)?
    };
    let mut call = Call::from(options);
    for (operand, view) in tensors.iter().filter(|(operand, _)| *operand != Operand::Schedule) {
        let (wanted, spec) = (operand.shape(&options), operand.spec());
        // Only what has a number for each head may be broadcast.
        let fits = |(&size, &full): (&usize, &usize)| {
            size == full || size == 1 && spec.is_strided && spec.is_per_head()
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
}
