//! The options of the scores that are simply on or off in a suite and on the command line.

/// Hands the list to `$declare`. A row is the key's help, its name and its [spelling](super::spelling), how it changes a call, and how a call shows
/// that it is on. The numbers in it have no bearing on speed.
macro_rules! switches {
    ($declare:ident) => {
        $declare! {
            /// 8-bit K and V have a scale on the device for each batch entry and head
            kv_scales as Flag: |call| call.k_scales().v_scales(), |options| options.k_scales || options.v_scales;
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
