/* An expert layer from C, on weights in ggml's Q8_0 blocks as a GGUF file holds them. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "tilefold/tilefold.h"

enum { experts = 4, hidden = 64, intermediate = 32, tokens = 3, top_k = 2, block = 32 };

typedef struct {
  uint16_t scale; /* float16 */
  int8_t codes[block];
} Block;

static void check(tilefold_status status) {
  if (status == TILEFOLD_OK) return;
  fprintf(stderr, "%s\n", tilefold_last_error());
  exit(1);
}

/* Every weight of expert e is (e + 1) / 64. */
static tilefold_weights* make_weights(int rows, int columns) {
  static Block blocks[experts * hidden * intermediate / block];
  const int per_expert = rows * columns / block;
  for (int i = 0; i < experts * per_expert; ++i) {
    blocks[i].scale = 0x2400;
    for (int j = 0; j < block; ++j) blocks[i].codes[j] = (int8_t)(i / per_expert + 1);
  }
  const tilefold_input view = {"q8_0", experts, rows, columns, .data = blocks};
  tilefold_weights* packed = NULL;
  check(tilefold_pack(&view, NULL, 0, &packed));
  return packed;
}

int main(void) {
  /* Once per model. The layer shares the packed weights, so their handles can go. */
  tilefold_weights* gate = make_weights(intermediate, hidden);
  tilefold_weights* up = make_weights(intermediate, hidden);
  tilefold_weights* down = make_weights(hidden, intermediate);
  tilefold_weights* gate_up = NULL;
  tilefold_experts* layer = NULL;
  check(tilefold_join(gate, up, &gate_up));
  check(tilefold_make_experts(gate_up, down, NULL, &layer));
  tilefold_free_weights(gate);
  tilefold_free_weights(up);
  tilefold_free_weights(gate_up);
  tilefold_free_weights(down);

  /* Once per batch. */
  float x[tokens * hidden];
  float y[tokens * hidden];
  for (int i = 0; i < tokens * hidden; ++i) x[i] = 1;
  const int32_t ids[tokens * top_k] = {0, 1, 3, 2, 1, -1};
  const float weights[tokens * top_k] = {0.75F, 0.25F, 0.5F, 0.5F, 1, 0};
  const tilefold_input in = {.rows = tokens, .columns = hidden, .data = x};
  const tilefold_output out = {.rows = tokens, .columns = hidden, .data = y};
  check(tilefold_run_experts(layer, &in, ids, weights, top_k, &out, 0));
  tilefold_free_experts(layer);

  int wrong = 0;
  for (int token = 0; token < tokens; ++token) {
    double want = 0;
    for (int slot = token * top_k; slot < (token + 1) * top_k; ++slot) {
      const double sum = ids[slot] + 1;
      want += weights[slot] * sum / (1 + exp(-sum)) * sum * intermediate * sum / 64;
    }
    for (int i = 0; i < hidden; ++i) wrong += !(fabs(y[token * hidden + i] - want) < 1e-2 * want);
  }
  printf("Tilefold %s: %d of %d results are wrong\n", tilefold_version(), wrong, tokens * hidden);
  return wrong != 0;
}
