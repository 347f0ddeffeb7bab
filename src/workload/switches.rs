//! The options of the scores that are simply on or off in a suite and on the command line.

/// Hands the list to `$declare`. A row is the key's help, its name and its [spelling](super::spelling), how it changes a call, and how a call shows
/// that it is on. The numbers in it have no bearing on speed.
macro_rules! switches {
    ($declare:ident) => {
        $declare! {
            /// Q, K and V are all e4m3, and the dtype is the output's; `--dtype fp8` is short for it
            fp8_q as Flag: |call| call.fp8(1.0, 1.0, 1.0), |options| options.fp8_q;
            /// 16-bit inputs may be rounded to fp8 on the way in, where that is faster
            allow_fp8 as Flag: |call| call.allow_fp8(), |options| options.allow_fp8;
            /// 8-bit tensors have a scale on the device for each batch entry and head
            kv_scales as Flag: |call| call.k_scales().v_scales().with(|it| it.q_scales = it.fp8_q),
                |options| options.k_scales || options.v_scales || options.q_scales;
            /// Scores pass through tanh; the cap may be given, and has no bearing on speed
            softcap as Cap: |call| call.softcap(30.0), |options| options.softcap.is_some();
            /// Scores fall with the distance from the diagonal, by a slope for each head
            alibi as Flag: |call| call.alibi(), |options| options.alibi_slopes;
            /// Each head has a sink: one more score, with no value
            sinks as Flag: |call| call.sinks(), |options| options.sinks;
            /// With --page, latent attention: --head-dim is the rotary part, and --head-dim-v the latent one
            latent as Flag: |call| call.latent(), |options| options.q_latent;
            /// Forward also returns each head's largest score
            max_scores as Flag: |call| call.max_scores(), |options| options.max_scores;
            /// A row has the same bits in any batch, chunk or cache; backward is deterministic
            invariant as Flag: |call| call.invariant(), |options| options.invariant;
        }
    };
}
pub(super) use switches;
