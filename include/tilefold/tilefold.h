/* Tilefold for C, and for languages that call C. Link libtilefold-c.so. See docs/c.md.
 *
 * Formats, activations and the like are named by strings, spelled as the C++ enumerators are.
 * A member left zero takes its default, and so do all those of a null `options`.
 * Every function may be called from several threads at once, with shared handles. */
#ifndef TILEFOLD_TILEFOLD_H
#define TILEFOLD_TILEFOLD_H

/* NOLINTBEGIN(modernize-*, readability-identifier-naming, performance-enum-size) */
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum tilefold_status {
  TILEFOLD_OK = 0,
  TILEFOLD_BAD_INPUT = 1, /* Nothing has been written. */
  TILEFOLD_OUT_OF_MEMORY = 2,
  TILEFOLD_FAILED = 3
} tilefold_status;

/* Why this thread's last failed call failed, or "". It is valid until the thread's next failure. */
const char* tilefold_last_error(void);

/* As "major.minor.patch". */
const char* tilefold_version(void);

/* `[rows, columns]` values, or a stack of such matrices, in memory that the caller owns. */
typedef struct tilefold_input {
  const char* format; /* "float32" by default; "bfloat16", "int8", "mxfp4", "q4_k" and so on. */
  int64_t matrices;   /* 0 for a single matrix. */
  int64_t rows;
  int64_t columns;
  const void* data;
  int64_t row_stride; /* In elements of `data`, which are bytes in a quantized format. */
  const void* scales; /* Contiguous. For all quantized formats but ggml's. */
  int64_t group;      /* In int8, int4, uint4 and fp8_e4m3: values per scale, or 0 for a row. */
  /* Contiguous. In uint4, a uint8_t zero point for each scale. In nvfp4 and ggml_nvfp4, a float for
   * each row that multiplies it, or null for ones. */
  const void* extras;
} tilefold_input;

/* The same for a result. Its format chooses the last step: a cast, or quantization. */
typedef struct tilefold_output {
  const char* format;
  int64_t rows;
  int64_t columns;
  void* data;
  int64_t row_stride;
  void* scales;
  int64_t group;
} tilefold_output;

typedef struct tilefold_activation {
  const char* kind; /* "none" in a matmul by default, and "swiglu" in an expert layer. */
  /* For "swiglu_clamped" and "swiglu_capped". If all are zero, they are those of gpt-oss. */
  float alpha;
  float limit;
  float shift;
} tilefold_activation;

/* ---- Weights ---- */

typedef struct tilefold_weights tilefold_weights;

/* Copies `[N, K]` or `[E, N, K]` weights into the kernels' layout. `gated` is null, "halves" or
 * "interleaved": where a gated activation finds its gate and up rows. A `threads` of 0, here and
 * below, means TILEFOLD_THREADS, or else OpenMP's count. */
tilefold_status tilefold_pack(const tilefold_input* weights, const char* gated, int threads,
                              tilefold_weights** result);

/* The same without a copy, for ggml's types and floats. Nothing is read yet. The memory must stay
 * valid and unchanged until the last call that uses these weights, or anything made from them. */
tilefold_status tilefold_borrow(const tilefold_input* weights, const char* gated,
                                tilefold_weights** result);

/* Two `[E, I, H]` weights as one `[E, 2I, H]` for a gated activation, with no copy. */
tilefold_status tilefold_join(const tilefold_weights* gate, const tilefold_weights* up,
                              tilefold_weights** result);

/* Null is allowed. Whatever was made from the weights stays valid. */
void tilefold_free_weights(tilefold_weights* weights);

/* ---- Matmuls: out = activation(a @ w.T + bias) + residual ---- */

typedef struct tilefold_matmul_options {
  const char* input_format;   /* What becomes of float activations: "precise" by default. */
  const tilefold_input* bias; /* One row of N, or one for each matrix of the weights. */
  tilefold_activation activation;
  const tilefold_input* residual;
  int threads;
} tilefold_matmul_options;

tilefold_status tilefold_matmul(const tilefold_input* a, const tilefold_weights* w,
                                const tilefold_output* out, const tilefold_matmul_options* options);

/* The next `counts[e]` rows of `a` meet matrix e of `w`, for each of its `groups` matrices. */
tilefold_status tilefold_grouped_matmul(const tilefold_input* a, const tilefold_weights* w,
                                        const int64_t* counts, int64_t groups,
                                        const tilefold_output* out,
                                        const tilefold_matmul_options* options);

/* Row s of `out` comes from matrix `ids[s]` of `w`, or is zero if that id is -1. Each row of `a`
 * serves `out->rows / a->rows` consecutive ids. It takes no residual, and `out` holds floats. */
tilefold_status tilefold_indexed_matmul(const tilefold_input* a, const tilefold_weights* w,
                                        const int32_t* ids, const tilefold_output* out,
                                        const tilefold_matmul_options* options);

/* ---- A whole mixture-of-experts layer ---- */

typedef struct tilefold_experts tilefold_experts;

typedef struct tilefold_experts_options {
  const char* input_format;
  tilefold_activation activation;
  /* Floats of `[E, 2I]` and `[E, H]`. The layer keeps copies. */
  const tilefold_input* gate_up_bias;
  const tilefold_input* down_bias;
} tilefold_experts_options;

/* `gate_up` is `[E, 2I, H]`, or `[E, I, H]` without a gate, and `down` is `[E, H, I]`. */
tilefold_status tilefold_make_experts(const tilefold_weights* gate_up, const tilefold_weights* down,
                                      const tilefold_experts_options* options,
                                      tilefold_experts** result);

/* `x` and `out` are floats of `[T, H]`, and may be the same memory. `ids` and `weights` are
 * contiguous `[T, top_k]`, and an id of -1 skips its slot. */
tilefold_status tilefold_run_experts(const tilefold_experts* experts, const tilefold_input* x,
                                     const int32_t* ids, const float* weights, int64_t top_k,
                                     const tilefold_output* out, int threads);

/* Null is allowed. */
void tilefold_free_experts(tilefold_experts* experts);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*, readability-identifier-naming, performance-enum-size) */

#endif
