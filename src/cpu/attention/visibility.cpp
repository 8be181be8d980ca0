#include "cpu/attention/visibility.hpp"

#include <limits>

#include "cpu/attention/kernels.hpp"
#include "cpu/row_codec.hpp"
#include "formats/access.hpp"

namespace tilefold::detail {
namespace {

/// A row of a mask or of a bias, as bits. The code `lowest` and the `spread` after it hide a key.
template <typename Bits>
struct KeyCodes {
  const std::byte* data;
  Index stride;
  Bits lowest;
  Bits spread;

  /// Without an early exit, so that the contiguous case becomes vector code.
  template <typename Test>
  bool any(Range keys, const Test& test) const {
    Bits found = 0;
    const auto scan = [&](Index step) {
      for (Index key = keys.begin; key < keys.end; ++key) {
        found |= Bits{test(read<Bits>(data + key * step))};
      }
    };
    stride == 1 ? scan(sizeof(Bits)) : scan(stride * Index{sizeof(Bits)});
    return found != 0;
  }

  bool shows_any(Range keys) const {
    return any(keys, [this](Bits code) { return Bits(code - lowest) > spread; });
  }

  /// `keys` without the hidden ones at either end.
  Range trim(Range keys) const {
    for (const Index step : {chunk_keys, Index{8}, Index{1}}) {
      while (keys.size() >= step && !shows_any({keys.begin, keys.begin + step})) keys.begin += step;
      while (keys.size() >= step && !shows_any({keys.end - step, keys.end})) keys.end -= step;
    }
    return keys;
  }
};

KeyCodes<std::uint8_t> mask_codes(const std::byte* row, const AttentionMask& mask) {
  return {row, mask.strides.column, 0, 0};
}

}  // namespace

float hiding_bias(Format format) {
  if (format == Format::float32) return std::numeric_limits<float>::lowest();
  return format == Format::bfloat16 ? -0x1.fep127F : -65504.0F;
}

/// In each format, the code of -Inf follows that of the lowest finite value.
template <typename Body>
auto Visibility::with_bias(const Body& body) const {
  const Format format = sequence_->bias->format;
  const Index stride = sequence_->bias->strides.column;
  if (format == Format::float32) return body(KeyCodes<std::uint32_t>{bias_, stride, 0xff7fffff, 1});
  const std::uint16_t lowest = format == Format::bfloat16 ? 0xff7f : 0xfbff;
  return body(KeyCodes<std::uint16_t>{bias_, stride, lowest, 1});
}

Visibility::Visibility(const AttentionSequence& sequence, const AttentionOptions& options,
                       Index head, Index query, Range among)
    : sequence_(&sequence), keys_{0, sequence.key_count()} {
  if (options.causal) {
    keys_.end = std::max<Index>(0, keys_.end - sequence.query.shape.rows + query + 1);
    if (options.window > 0) keys_.begin = std::max<Index>(0, keys_.end - options.window);
  }
  keys_ = keys_.intersect(among);
  if (keys_.empty()) return;
  const AttentionMask& mask = sequence.mask;
  if (mask.data != nullptr) {
    mask_ = static_cast<const std::byte*>(mask.data) + head * mask.strides.matrix +
            query * mask.strides.row;
    keys_ = mask_codes(mask_, mask).trim(keys_);
  }
  if (const std::optional<View>& bias = sequence.bias) {
    bias_ = element_address(bias->matrix(bias->shape.matrices == 1 ? 0 : head), query);
    const bool matters = with_bias([&](const auto& codes) {
      keys_ = codes.trim(keys_);
      return codes.any(keys_, [](auto code) { return code != 0; });
    });
    if (!matters) bias_ = nullptr;
  }
  if (mask_ != nullptr &&
      !mask_codes(mask_, mask).any(keys_, [](auto code) { return code == 0; })) {
    mask_ = nullptr;
  }
}

bool Visibility::is_shared_by_heads(const AttentionSequence& sequence) {
  const std::optional<View>& bias = sequence.bias;
  return (sequence.mask.data == nullptr || sequence.mask.strides.matrix == 0) &&
         (!bias || bias->shape.matrices == 1 || bias->strides.matrix == 0);
}

bool Visibility::may_see(Range keys) const {
  keys = keys.intersect(keys_);
  return !keys.empty() &&
         (mask_ == nullptr || mask_codes(mask_, sequence_->mask).shows_any(keys)) &&
         (bias_ == nullptr || with_bias([&](const auto& codes) { return codes.shows_any(keys); }));
}

void Visibility::load_bias(const Kernels& kernels, Range keys, float* to) const {
  if (bias_ == nullptr) {
    std::fill_n(to, keys.size(), 0.0F);
  } else {
    View row = *sequence_->bias;
    row.data = bias_;
    load_floats(kernels, row.columns(keys.begin, keys.size()), 0, to);
  }
  if (mask_ == nullptr) return;
  const Index stride = sequence_->mask.strides.column;
  for (Index i = 0; i < keys.size(); ++i) {
    const bool hidden = mask_[(keys.begin + i) * stride] == std::byte{0};
    to[i] = hidden ? -std::numeric_limits<float>::infinity() : to[i];
  }
}

}  // namespace tilefold::detail
