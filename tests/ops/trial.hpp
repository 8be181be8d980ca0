// The harness of the matmul tests. A Case describes a call, and a Trial makes seeded operands for
// it, runs it into guarded, poisoned memory with a poisoned workspace of exactly the size asked
// for, and compares the result with the reference. A failure prints the Case.
#pragma once

#include <gtest/gtest.h>

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "reference/expected.hpp"
#include "tests/support/array.hpp"
#include "tests/support/data.hpp"
#include "tilefold/tilefold.hpp"

namespace tilefold::test {

struct Operand {
  Format format = Format::float32;
  std::int64_t group = 0;
};

struct Pairing {
  Operand a = {};
  Operand w = {};
  InputFormat input = InputFormat::precise;

  /// Whether the bits are the same on every instruction set.
  bool integer() const;
};

inline constexpr Pairing w8a8{{Format::int8}, {Format::int8}};
inline constexpr Pairing w4a4{{Format::mxfp4}, {Format::mxfp4}};
inline constexpr Pairing precise_int8{{Format::float32}, {Format::int8}};
inline constexpr Pairing precise_mxfp4{{Format::float32}, {Format::mxfp4}};

inline constexpr std::array float_formats = {Format::float32, Format::bfloat16, Format::float16};
inline constexpr std::array mx_formats = {Format::mxfp4, Format::mxfp8_e4m3, Format::mxfp8_e5m2};
inline constexpr std::array scale_rules = {ScaleRule::floor, ScaleRule::ceil, ScaleRule::rceil,
                                           ScaleRule::even};
inline constexpr std::array input_formats = {InputFormat::precise,    InputFormat::per_token,
                                             InputFormat::bfloat16,   InputFormat::mxfp4,
                                             InputFormat::mxfp8_e4m3, InputFormat::mxfp8_e5m2};
inline constexpr std::array gated_layouts = {Gated::none, Gated::halves, Gated::interleaved};
inline constexpr std::array stages = {Stage::sum, Stage::scale, Stage::bias, Stage::activation,
                                      Stage::residual};
inline constexpr std::array row_schedules = {RowSchedule::automatic, RowSchedule::row_blocks,
                                             RowSchedule::split_columns};
inline constexpr std::array activation_kinds = {
    ActivationKind::none,  ActivationKind::relu,       ActivationKind::gelu,
    ActivationKind::silu,  ActivationKind::gelu_tanh,  ActivationKind::swiglu,
    ActivationKind::geglu, ActivationKind::geglu_tanh, ActivationKind::swiglu_clamped};
inline constexpr std::array tuning_switches = {
    &Tuning::double_buffering,   &Tuning::sliding_window,
    &Tuning::tail_balance,       &Tuning::early_write_out,
    &Tuning::bank_aware_buffers, &Tuning::merged_scale_loads,
    &Tuning::resident_a,         &Tuning::fold,
    &Tuning::work_stealing};

/// ggml's types.
std::vector<Format> block_formats();
/// Those, and the other formats that only weights have, in several groups.
std::vector<Operand> weights_only_operands();
/// Every other way to store weights, and so every output but int32.
std::vector<Operand> all_operands();
/// Every kind of activations against every kind of weights.
std::vector<Pairing> all_pairings();
/// One pairing for each way of summing.
std::vector<Pairing> main_pairings();

enum class Split : std::uint8_t { none, along_m, along_k };

struct Case {
  Pairing pairing = w8a8;
  std::int64_t m = 5;
  std::int64_t n = 70;
  std::int64_t k = 100;
  Texture texture = Texture::mixed;
  Split split = Split::none;
  Groups::Kind list_kind = Groups::Kind::counts;
  std::vector<std::int64_t> list = {};
  std::int64_t experts = 0;  ///< 0 means one for each entry of `list`.
  Gated gated = Gated::none;
  std::optional<Format> bias = {};
  bool bias_per_group = false;
  Activation activation = {};
  std::optional<Format> residual = {};
  Operand out = {};
  ScaleRule rule = ScaleRule::floor;
  Layout layout = Layout::contiguous;  ///< Of every input.
  Layout out_layout = Layout::contiguous;
  std::uint64_t seed = 0;
  /// Whether float weights stay in their guarded memory, as those of ggml's types always do.
  bool borrowed = false;
};

/// Whether `got` holds the same bits, or a result that the reference allows.
::testing::AssertionResult same(const View& expected, const View& got);
::testing::AssertionResult same(const reference::Expected& expected, const View& got,
                                ScaleRule rule = ScaleRule::floor);

/// Appends a digest of a result that must be the same everywhere to the file that TILEFOLD_DIGESTS
/// names, if any. CI compares those files across processors and compilers.
void record_digest(const std::string& name, const View& result);

/// Calls `body` with each of `tested_isas`, which a failure then names.
void on_every_isa(const std::function<void(const Context&)>& body);

class Trial {
 public:
  explicit Trial(const Case& its_case);
  /// With operands of the test's own, whose formats and shapes replace those of the Case.
  Trial(const View& its_a, const View& its_w, const Case& its_case = {});

  Case spec;
  Array a;
  Array w;
  PackedWeights packed;
  MatmulOptions options;

  Groups groups() const { return {spec.list_kind, spec.list}; }
  Shape shape_after(Stage stage) const;
  Array new_output() const;
  std::size_t workspace_size(const Context& context) const;
  reference::Expected expected(Stage last = Stage::residual) const;

  /// Just the operator.
  void call(const MutableView& out, const Context& context = {}) const;
  /// The operator with a new output and workspace.
  Array run(const Context& context = {}, std::byte workspace_fill = poison) const;

  /// Compares with the reference on every instruction set, and returns the last result.
  Array check(const Context& base = {}) const;

  std::string describe() const;

 private:
  void expect_rounded_float32(const Array& result, const Context& context) const;

  std::optional<Array> bias_;
  std::optional<Array> residual_;
};

inline void check(const Case& spec, const Context& base = {}) { Trial(spec).check(base); }

}  // namespace tilefold::test
