// clang-format off
{% include "ptx/bits.cuh" %}
{% include "attention/fragment.cuh" %}
{% include "attention/rules.cuh" %}
{% include "attention/blocks.cuh" %}
{% include "attention/columns.cuh" %}
{% include "attention/scores.cuh" %}
{% include "attention/place.cuh" %}
{% if MASKED and BY_KEYS %}{% include "attention/mask_by_keys.cuh" %}{% else -%}
{% if MASKED %}{% include "attention/mask.cuh" %}{% else %}{% include "attention/no_mask.cuh" %}{% endif %}
{% include "attention/mask_by_queries.cuh" %}{% endif %}
{% if DROPOUT %}{% include "attention/dropout.cuh" %}{% else %}{% include "attention/no_dropout.cuh" %}{% endif %}
{% include "attention/statistics.cuh" %}
{% include "attention/gradients.cuh" %}
{% include "attention/output.cuh" -%}
// clang-format on
