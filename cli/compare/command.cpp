// tilefold compare: a kernel's output against a golden one.
#include <charconv>
#include <cmath>
#include <iostream>
#include <map>
#include <nlohmann/json.hpp>

#include "checkpoint/npy.hpp"
#include "checkpoint/safetensors.hpp"
#include "cli/compare/differences.hpp"
#include "cli/names.hpp"
#include "cli/output.hpp"

namespace tilefold::cli {
namespace {

using detail::Dimensions;
using detail::StoredTensor;

/// The arrays in one file, by name. A raw dump has none until `read_raw` says what it holds.
class DumpFile {
 public:
  DumpFile(const std::string& path, const std::string& only) : file_(path) {
    file_.parse([&](detail::Bytes bytes) {
      if (detail::is_npy(bytes) || path.ends_with(".npy")) {
        npy_ = detail::parse_npy_tensor(bytes);
        tensors_.emplace("", npy_.tensor);
      } else if (path.ends_with(".safetensors") || looks_like_safetensors(bytes)) {
        for (StoredTensor& tensor : detail::parse_safetensors(bytes).tensors) {
          if (only.empty() || tensor.name == only) tensors_[tensor.name] = tensor;
        }
        if (tensors_.empty()) {
          detail::fail("there is no tensor ", only.empty() ? "" : detail::quote(only));
        }
      }
    });
  }

  bool is_raw() const { return tensors_.empty(); }
  const std::map<std::string, StoredTensor>& tensors() const { return tensors_; }
  std::string name() const { return detail::quote(file_.path().string()); }

  /// What is not given comes from `other`. With no shape there either, the dump is one row.
  void read_raw(const std::string& dtype, Dimensions shape, const DumpFile& other) {
    if (!is_raw()) return;
    const StoredTensor* like = other.is_raw() ? nullptr : &other.tensors_.begin()->second;
    if (dtype.empty() && like == nullptr) {
      detail::fail(name(), " is neither .npy nor safetensors: give its type with --dtype");
    }
    const ElementType& type = find_element_type(dtype.empty() ? like->dtype : dtype);
    const std::int64_t size = std::ssize(file_.bytes());
    if (shape.empty()) shape = like != nullptr ? like->shape : Dimensions{size / type.size};
    const StoredTensor tensor{"", std::string(type.stored), shape, file_.bytes()};
    if (size % type.size != 0 || tensor.elements() != size / type.size) {
      detail::fail(name(), " has ", size, " bytes, which is not a raw dump of ", type.name, " ",
                   detail::to_text(shape), "; see --dtype and --shape");
    }
    tensors_.emplace("", tensor);
  }

 private:
  /// Raw data can have a brace in its ninth byte, but hardly a plausible length before it.
  static bool looks_like_safetensors(detail::Bytes bytes) {
    if (!detail::is_safetensors(bytes)) return false;
    const Number length = find_element_type("uint64").read(bytes.data());
    return length >= 2 && length < bytes.size() &&
           detail::as_text(bytes).substr(8, length).find("data_offsets") != std::string_view::npos;
  }

  detail::MappedFile file_;
  detail::NpyTensor npy_;
  std::map<std::string, StoredTensor> tensors_;
};

struct ComparedTensor {
  std::string name;
  const StoredTensor& actual;
  const StoredTensor& expected;
  CompareSettings settings;
  Differences found;
};

std::string number_text(Number value, int digits = 4) {
  std::array<char, 64> text{};
  const bool whole = std::abs(value) < 0x1p64L && value == std::trunc(value);
  std::snprintf(text.data(), text.size(), "%.*Lg", whole ? 20 : digits, value);
  return text.data();
}

Dimensions position_of(std::int64_t index, const Dimensions& shape) {
  Dimensions position(shape.size());
  for (std::size_t i = shape.size(); i-- > 0; index /= shape[i]) position[i] = index % shape[i];
  return position;
}

std::string span_text(const char* noun, detail::Range range) {
  return range.size() == 1
             ? noun + (" " + std::to_string(range.begin))
             : noun + ("s " + std::to_string(range.begin)) + "-" + std::to_string(range.end - 1);
}

std::string cluster_text(const ErrorCluster& cluster) {
  return span_text("row", cluster.rows) + ", " + span_text("column", cluster.columns) + ": " +
         std::to_string(cluster.failures) + " of " +
         std::to_string(cluster.rows.size() * cluster.columns.size());
}

void print_compared(const ComparedTensor& it) {
  const Differences& found = it.found;
  const auto type = [](const StoredTensor& of) {
    return std::string(find_element_type(of.dtype).name);
  };
  const auto share = [](std::int64_t part, std::int64_t all) {
    return std::to_string(part) + " of " + std::to_string(all);
  };
  if (!it.name.empty()) print_field("tensor", it.name);
  print_field("arrays", type(it.actual) + " against " + type(it.expected) + ", " +
                            detail::to_text(it.actual.shape));
  print_field("failures", share(found.failures, found.elements) + ", at atol " +
                              number_text(it.settings.atol) + " and rtol " +
                              number_text(it.settings.rtol));
  print_field("error", "max " + number_text(found.max_error) + ", mean " +
                           number_text(found.mean_error) + ", max relative " +
                           number_text(found.max_relative_error) + ", relative RMS " +
                           number_text(found.relative_rms_error));
  if (found.not_finite > 0) print_field("NaN or Inf", counted(found.not_finite, "failure"));
  if (found.saturation) {
    print_field("saturated", share(found.saturation->actual, found.elements) + ", against " +
                                 std::to_string(found.saturation->expected) + " expected");
  }
  if (found.saturated()) {
    print_field("", "Most failures are saturated. If the scales are right, suspect a store that");
    print_field("", "overtook the vector pipe; if they are too small, the row maxima.");
  }
  if (found.failures == 0) return;
  print_field("within", cluster_text(found.extent));
  print_field("rows", share(found.failing_rows, found.rows) + " have failures");
  for (const ErrorCluster& row : found.worst_rows) print_field("", cluster_text(row));
  print_field("tiles", share(found.failing_tiles, found.tiles) + " have failures");
  for (const ErrorCluster& tile : found.worst_tiles) print_field("", cluster_text(tile));
  for (const Mismatch& worst : found.worst) {
    print_field(&worst == found.worst.data() ? "worst" : "",
                detail::to_text(position_of(worst.index, it.actual.shape)) + " is " +
                    number_text(worst.actual, 9) + ", expected " + number_text(worst.expected, 9));
  }
}

/// JSON has no NaN or Inf, so those are text.
Json number_json(Number value) {
  if (!std::isfinite(value)) return std::isnan(value) ? "nan" : number_text(value);
  if (std::abs(value) < 0x1p63L && value == std::trunc(value)) {
    return static_cast<std::int64_t>(value);
  }
  return static_cast<double>(value);
}

Json clusters_json(std::int64_t all, std::int64_t failing, const std::vector<ErrorCluster>& worst) {
  Json list = Json::array();
  for (const auto& [rows, columns, failures] : worst) {
    list.push_back({{"first_row", rows.begin},
                    {"rows", rows.size()},
                    {"first_column", columns.begin},
                    {"columns", columns.size()},
                    {"failures", failures}});
  }
  return {{"count", all}, {"failing", failing}, {"worst", list}};
}

Json compared_json(const ComparedTensor& it) {
  const Differences& found = it.found;
  Json json = {{"name", it.name},
               {"passed", found.failures == 0},
               {"shape", it.actual.shape},
               {"actual_dtype", find_element_type(it.actual.dtype).name},
               {"expected_dtype", find_element_type(it.expected.dtype).name},
               {"atol", it.settings.atol},
               {"rtol", it.settings.rtol},
               {"elements", found.elements},
               {"failures", found.failures},
               {"not_finite", found.not_finite},
               {"max_error", number_json(found.max_error)},
               {"mean_error", number_json(found.mean_error)},
               {"max_relative_error", number_json(found.max_relative_error)},
               {"relative_rms_error", number_json(found.relative_rms_error)},
               {"rows", clusters_json(found.rows, found.failing_rows, found.worst_rows)},
               {"tiles", clusters_json(found.tiles, found.failing_tiles, found.worst_tiles)},
               {"worst", Json::array()},
               {"saturation", nullptr}};
  for (const Mismatch& worst : found.worst) {
    json["worst"].push_back({{"index", position_of(worst.index, it.actual.shape)},
                             {"actual", number_json(worst.actual)},
                             {"expected", number_json(worst.expected)}});
  }
  if (found.saturation) {
    json["saturation"] = {{"actual", found.saturation->actual},
                          {"expected", found.saturation->expected},
                          {"explains_failures", found.saturated()}};
  }
  return json;
}

double parse_tolerance(const char* option, const std::string& text, double otherwise) {
  if (text.empty()) return otherwise;
  double value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || *end != '\0' || !std::isfinite(value) || value < 0) {
    detail::fail(option, " is ", detail::quote(text), ", and must be a number of at least 0");
  }
  return value;
}

class Compare : public Command {
  void declare(Arguments& arguments) override {
    const std::vector<std::string> types = names_in(element_types());
    arguments.option("ACTUAL", actual_, "A .npy file, safetensors, or a raw dump").required();
    arguments.option("EXPECTED", expected_, "The golden result, as any of those").required();
    arguments.option("--atol", atol_, "Absolute tolerance (default: by type)").shown_as("NUMBER");
    arguments.option("--rtol", rtol_, "Relative tolerance (default: by type)").shown_as("NUMBER");
    arguments.option("--tensor", tensor_, "Only this tensor of safetensors").shown_as("NAME");
    arguments.option("--dtype", dtype_, "Of raw dumps (default: the other file's)").one_of(types);
    arguments.option("--expected-dtype", expected_dtype_, "Of a raw EXPECTED, if it differs")
        .one_of(types);
    arguments.option("--shape", shape_, "Of raw dumps (default: the other file's)");
    arguments.option("--tile", tile_, "The tiles to count failures in").shown_as("ROWS,COLUMNS");
    arguments.option("--worst", listed_, "How many elements, rows and tiles to list");
    arguments.footer =
        "An element passes if |actual - expected| <= atol + rtol * |expected|.\n"
        "The exit status is 0 if all pass, 1 if any fails, and 2 for bad input.";
  }

  int run(const Common& common) override {
    const auto is_size = [](std::int64_t size) { return size >= 1 && size <= 1 << 30; };
    if (tile_.size() != 2 || !std::ranges::all_of(tile_, is_size)) {
      detail::fail("--tile takes ROWS,COLUMNS, each from 1 to 2^30");
    }
    if (listed_ < 0 || listed_ > 1000) detail::fail("--worst is ", listed_, ", not 0 to 1000");
    DumpFile actual(actual_, tensor_);
    DumpFile expected(expected_, tensor_);
    if (!actual.is_raw() && !expected.is_raw() &&
        !(dtype_.empty() && expected_dtype_.empty() && shape_.empty())) {
      detail::fail("--dtype and --shape describe raw dumps, and neither file is one");
    }
    actual.read_raw(dtype_, shape_, expected);
    expected.read_raw(expected_dtype_.empty() ? dtype_ : expected_dtype_, shape_, actual);

    const std::vector<ComparedTensor> all = compare_files(actual, expected);
    const bool passed =
        std::ranges::all_of(all, [](const ComparedTensor& it) { return it.found.failures == 0; });
    if (common.json) {
      Json json = {{"passed", passed}};
      for (const ComparedTensor& it : all) json["tensors"].push_back(compared_json(it));
      print_json(json);
    } else {
      for (const ComparedTensor& it : all) {
        print_compared(it);
        std::cout << '\n';
      }
      std::cout << (passed ? "PASS\n" : "FAIL\n");
    }
    return passed ? 0 : 1;
  }

  /// Lone arrays are compared whatever their names, and several by name.
  std::vector<ComparedTensor> compare_files(const DumpFile& actual,
                                            const DumpFile& expected) const {
    if (actual.tensors().size() == 1 && expected.tensors().size() == 1) {
      const auto& [name, golden] = *expected.tensors().begin();
      return {compare_tensors(name, actual.tensors().begin()->second, golden)};
    }
    for (const auto& [has, lacks] :
         {std::pair(&actual, &expected), std::pair(&expected, &actual)}) {
      for (const auto& [name, tensor] : has->tensors()) {
        if (name.empty() || lacks->tensors().contains(name)) continue;
        detail::fail(has->name(), " has the tensor ", detail::quote(name), " and ", lacks->name(),
                     " does not; choose one with --tensor");
      }
    }
    std::vector<ComparedTensor> all;
    for (const auto& [name, golden] : expected.tensors()) {
      const auto found = actual.tensors().find(name);
      if (found == actual.tensors().end()) detail::fail("choose one tensor with --tensor");
      all.push_back(compare_tensors(name, found->second, golden));
    }
    return all;
  }

  ComparedTensor compare_tensors(const std::string& name, const StoredTensor& actual,
                                 const StoredTensor& expected) const {
    if (actual.shape != expected.shape) {
      detail::fail(name.empty() ? "the array" : detail::quote(name), " is ",
                   detail::to_text(actual.shape), " in ACTUAL and ",
                   detail::to_text(expected.shape), " in EXPECTED");
    }
    const double rtol =
        std::max(find_element_type(actual.dtype).rtol, find_element_type(expected.dtype).rtol);
    // A tolerance that is given stands alone, so that `--atol 0` asks for equality.
    const bool by_type = atol_.empty() && rtol_.empty();
    const CompareSettings settings{parse_tolerance("--atol", atol_, by_type && rtol > 0 ? 1e-5 : 0),
                                   parse_tolerance("--rtol", rtol_, by_type ? rtol : 0), tile_[0],
                                   tile_[1], listed_};
    return {name, actual, expected, settings, find_differences(actual, expected, settings)};
  }

  std::string actual_;
  std::string expected_;
  std::string atol_;
  std::string rtol_;
  std::string tensor_;
  std::string dtype_;
  std::string expected_dtype_;
  Dimensions shape_;
  std::vector<std::int64_t> tile_ = {128, 256};
  std::int64_t listed_ = 5;
};

const Registration<Compare> compare_registration("compare", "Compare an array with a golden one");

}  // namespace
}  // namespace tilefold::cli
