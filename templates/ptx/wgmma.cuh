// ---- Warpgroup products: c (64 x n) = or += a (64 x 16) times b (16 x n), run asynchronously.
// `a` is four registers or a matrix descriptor, `b` a descriptor, the flag whether b is transposed. With E4M3
// in its place they are 32 deep, none is transposed, and the sums keep only about 14 bits. Where
// the elements are fp32, the operands are bf16 parts.

DEV void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEV void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
// Returns once at most PENDING committed groups are still running.
template <int PENDING>
DEV void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving a use of these registers across an asynchronous product.
template <int N>
DEV void pin(float (&x)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(x[i])::"memory");
}
template <int N>
DEV void pin(u32 (&x)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+r"(x[i])::"memory");
}

// A warpgroup gives up or claims registers, to own COUNT a thread.
template <int COUNT>
DEV void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT>
DEV void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}
// clang-format off
{% for product in products %}{% if product.used %}
{%- set count = product.n // 2 %}
{%- if FP8 %}{% set type = "e4m3" %}{% elif Element == "F32" %}{% set type = "bf16" %}{% else %}{% set type = Element | lower %}{% endif %}
DEV void wgmma_{{ "add" if product.adds else "set" }}(float (&c)[{{ count }}], {{ "const u32* a" if product.a_in_registers else "u64 a" }}, u64 b, {% if FP8 %}E4M3{% else %}Flag<{{ product.transposed }}>{% endif %}) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n{{ product.n }}k{{ 32 if type == "e4m3" else 16 }}.f32.{{ type }}.{{ type }} {"
{%- for i in range(end=count) %}
{%- if i % 16 == 0 %}
      "{% endif %} %{{ i }}{{ "" if loop.last else "," }}{% if i % 16 == 15 or loop.last %}"{% endif %}
{%- endfor %}
{%- if product.a_in_registers %}
      " }, { %{{ count + 1 }}, %{{ count + 2 }}, %{{ count + 3 }}, %{{ count + 4 }} }, %{{ count }}, {{ 1 if product.adds else 0 }}, 1, 1{% if type != "e4m3" %}, {{ 1 if product.transposed else 0 }}{% endif %};"
{%- else %}
      " }, %{{ count + 1 }}, %{{ count }}, {{ 1 if product.adds else 0 }}, 1, 1{% if type != "e4m3" %}, 0, {{ 1 if product.transposed else 0 }}{% endif %};"
{%- endif %}
      :{% for i in range(end=count) %}{% if i % 8 == 0 and not loop.first %}
       {% endif %} "{{ "+" if product.adds else "=" }}f"(c[{{ i }}]){{ "" if loop.last else "," }}{% endfor %}
      : "l"(b), {{ '"r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])' if product.a_in_registers else '"l"(a)' }});
}
{% endif %}{% endfor -%}
  // clang-format on
