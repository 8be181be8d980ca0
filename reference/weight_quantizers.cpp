#include "reference/weight_quantizers.hpp"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <vector>

#include "reference/codecs.hpp"
#include "reference/elements.hpp"
#include "reference/quantize.hpp"

namespace tilefold::reference {
namespace {

struct Choice {
  float scale;
  float zero = 0;  // from -8 to 7, like the elements of int4
  int code = 0;    // of a scale that is stored in a byte

  bool usable() const { return scale != 0 && !std::isnan(scale); }
};

// The first with the least squared error.
Choice best_choice(Format element, std::span<const float> x, std::vector<Choice> choices) {
  if (!choices.front().usable()) return choices.front();
  std::erase_if(choices, [](const Choice& choice) { return !choice.usable(); });
  return std::ranges::min(choices, {}, [&](const Choice& choice) {
    float sum = 0;
    for (const float value : x) {
      const float exact = value / choice.scale + choice.zero;
      const float distance = exact - static_cast<float>(round_to(element, exact));
      sum += distance * distance;
    }
    return double{choice.scale} * choice.scale * sum;
  });
}

float rounded_scale(Format type, float scale) {
  return static_cast<float>(
      round_to(type, std::clamp<double>(scale, -largest(type), largest(type))));
}

float nearest_int4(float value) {
  return std::isnan(value) ? -8 : static_cast<float>(round_to(Format::int4, value));
}

// uint4 is int4 with 8 added to its elements and to its zero point alike.
void store_elements(Format element, std::span<const float> x, const MutableView& out,
                    const Place& place, const Choice& choice) {
  for (std::int64_t k = 0; k < std::ssize(x); ++k) {
    float value = choice.usable() ? x[k] / choice.scale : 0;
    if (choice.zero != 0) value += choice.zero;
    set_code(out, place.row, place.first_column + k, encode(element, value));
  }
}

Choice choose_int4(std::span<const float> x, bool symmetric, ScaleRule rule, Format type) {
  const float amax = largest_magnitude(x);
  if (std::isnan(amax)) return {amax};
  float low = 0;
  float high = 0;
  for (const float value : x) {
    low = std::min(low, value);
    high = std::max(high, value);
  }
  const float range = std::min(high - low, FLT_MAX);
  Choice plain = {rounded_scale(type, symmetric ? amax / 7.5F : range / 15)};
  if (!plain.usable()) return plain;
  if (!symmetric) plain.zero = nearest_int4(-8 - low / plain.scale);
  if (rule != ScaleRule::search) return plain;

  std::vector<Choice> coarse = {plain};
  for (int quarters = 26; symmetric && quarters <= 48; ++quarters) {
    const float extreme = high > -low ? high : low;
    coarse.push_back({rounded_scale(type, -extreme / (static_cast<float>(quarters) / 4))});
  }
  for (int halves = 28; !symmetric && halves <= 38; ++halves) {
    const float scale = rounded_scale(type, range / (static_cast<float>(halves) / 2));
    const float middle = -(low + high) / scale / 2;
    coarse.push_back({scale, nearest_int4(middle - 1)});
    coarse.push_back({scale, nearest_int4(middle)});
  }
  const Choice first = best_choice(Format::int4, x, coarse);
  std::vector<Choice> fine;
  for (const float parts : {160.0F, 156.0F, 157.0F, 158.0F, 159.0F, 161.0F, 162.0F, 163.0F}) {
    fine.push_back({rounded_scale(type, first.scale * (parts / 160)), first.zero});
  }
  return best_choice(Format::int4, x, fine);
}

}  // namespace

std::uint8_t searched_scale_byte(Format format, std::span<const float> x) {
  const int plain = scale_byte(format, ScaleRule::floor, largest_magnitude(x));
  if (plain == 255) return plain;
  std::vector<Choice> choices;
  for (const int byte : {plain, plain + 1, plain - 1}) {
    if (byte >= 0) choices.push_back({static_cast<float>(decode_scale(byte)), 0, byte});
  }
  return best_choice(format, x, choices).code;
}

float store_global_scale(std::span<const float> x, const MutableView& out, std::int64_t row,
                         ScaleRule rule) {
  if (out.format != Format::nvfp4 || out.extras == nullptr) return 1;
  float divisor = 1 / largest_magnitude(x) * (rule == ScaleRule::search ? 1344.0F : 2688.0F);
  if (!std::isfinite(divisor)) divisor = 1;
  set_extra_code(out, row, 0, encode(Format::float32, 1 / divisor));
  return divisor;
}

void store_nvfp4(std::span<const float> x, const MutableView& out, const Place& place,
                 ScaleRule rule, float divisor) {
  const auto with_code = [&](int code) {
    return Choice{static_cast<float>(decode(Format::fp8_e4m3, code)) / divisor, 0, code};
  };
  const float amax = largest_magnitude(x);
  const int plain = std::isnan(amax) ? 0x7F : int(encode(Format::fp8_e4m3, divisor * (amax / 6)));
  std::vector<Choice> choices = {with_code(plain)};
  for (int code = plain - 4; rule == ScaleRule::search && code <= plain + 7; ++code) {
    if (code > 0 && code < 0x7F) choices.push_back(with_code(code));
  }
  const Choice choice = best_choice(Format::nvfp4, x, choices);
  set_scale_code(out, place.row, place.scale_index, choice.code);
  store_elements(Format::nvfp4, x, out, place, choice);
}

void store_fp8(std::span<const float> x, const MutableView& out, const Place& place,
               Format source) {
  const Choice choice = {rounded_scale(source, largest_magnitude(x) / 448)};
  set_scale_code(out, place.row, place.scale_index, encode(Format::float32, choice.scale));
  store_elements(Format::fp8_e4m3, x, out, place, choice);
}

void store_int4(std::span<const float> x, const MutableView& out, const Place& place,
                ScaleRule rule, Format source) {
  const Choice choice = choose_int4(x, out.format == Format::int4, rule, source);
  set_scale_code(out, place.row, place.scale_index, encode(Format::float32, choice.scale));
  if (out.format == Format::uint4) {
    set_extra_code(out, place.row, place.scale_index, encode(Format::int4, choice.zero));
  }
  store_elements(Format::int4, x, out, place, choice);
}

}  // namespace tilefold::reference
