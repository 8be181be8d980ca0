/* What a peer library must offer to be timed by `tilefold bench --peer FILE.so`. The plug-in
 * exports one function, `tilefold_peer`, and should hide every other symbol, so that several builds
 * of one library can share a process. No function may throw. */
#ifndef TILEFOLD_BENCH_PEERS_INTERFACE_H
#define TILEFOLD_BENCH_PEERS_INTERFACE_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { tilefold_peer_version = 1 };

/* Contiguous [matrices, rows, columns], laid out as tilefold/tensor.hpp says, with one scale per
 * row for int8. It is valid only during the call that receives it. */
struct TilefoldPeerTensor {
  const char* format; /* "float32", "int8", "mxfp4" and so on */
  int64_t matrices;
  int64_t rows;
  int64_t columns;
  const void* data;
  const void* scales;
};

struct TilefoldPeer {
  int version;
  const char* name;

  /* Copies the weights of `a @ weights.T`, with `down` null, or of a SwiGLU expert layer, with the
   * gate in the first half of `weights`. Returns null if the peer has no tuned code for them. */
  void* (*load)(const struct TilefoldPeerTensor* weights, const struct TilefoldPeerTensor* down);
  void (*unload)(void* handle);

  /* Copies the activations, float32 or int8, and does all that need not be timed. `top_k` is 0 for
   * a matmul. Returns a description of the code that will run, or null if there is no tuned code.
   */
  const char* (*prepare)(void* handle, const struct TilefoldPeerTensor* a, int64_t top_k,
                         int threads);

  /* The timed call. `ids` is [rows, top_k], or null for a matmul. */
  void (*run)(void* handle, const int32_t* ids);

  /* One row of the last result. A layer has a row for each slot, since peers leave out the sum. */
  void (*read_row)(void* handle, int64_t row, float* out);
};

__attribute__((visibility("default"))) const struct TilefoldPeer* tilefold_peer(void);

#ifdef __cplusplus
}
#endif

#endif
