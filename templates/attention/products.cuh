// clang-format off
{% include "ptx/copy.cuh" %}
{% include "ptx/matrix.cuh" %}
{% include "ptx/mma.cuh" %}
{% include "attention/copy_tile.cuh" %}
{% include "attention/padded_tile.cuh" %}
{% if Element == "F32" -%}
{% include "attention/products_fp32.cuh" %}
{% elif KvElement == Element -%}
{% include "attention/products_half.cuh" %}
{% else -%}
{% include "ptx/fp8.cuh" %}
{% include "attention/products_fp8.cuh" %}
{% endif -%}
// clang-format on
