// clang-format off
{% include "ptx/bits.cuh" %}
{% include "attention/fragment.cuh" %}
{% include "attention/rules.cuh" %}
{% include "attention/blocks.cuh" %}
{% include "attention/schedule.cuh" %}
{% include "attention/walk.cuh" %}
{% include "attention/scores.cuh" %}
{% if MASKED %}{% include "attention/mask.cuh" %}{% else %}{% include "attention/no_mask.cuh" %}{% endif %}
{% if DROPOUT %}{% include "attention/dropout.cuh" %}{% else %}{% include "attention/no_dropout.cuh" %}{% endif %}
{% include "attention/softmax.cuh" %}
{% include "attention/output.cuh" -%}
// clang-format on
