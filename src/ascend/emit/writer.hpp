// Writes the MLIR that bishengir-compile takes from Triton: tensors of fixed sizes, of which an
// edge tile loads and stores a corner. cube.hpp adds the compiler's own operations. Values are
// known by their names, without the percent sign.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "ascend/recording.hpp"

namespace tilefold::ascend::detail {

/// The size of a dimension that is known only when the kernel runs.
inline constexpr Index dynamic_size = -1;

/// A tensor, or an index if it has no sizes.
struct Value {
  std::string name;
  std::vector<Index> sizes = {};
  std::string element = "index";

  /// `kind` is "tensor" or "memref".
  std::string type(const char* kind = "tensor") const;
};

/// A kernel's argument, seen as a matrix.
struct Array {
  std::string name;
  std::string element;
  Index row_length = 1;
};

/// One side of a transfer: a tensor's size, and the index that says how much of it is used.
struct Extent {
  Index size;
  std::string used = {};
};

enum class Padding : std::uint8_t { none, zeros };

/// An `expression` is affine, over the names of indices: "first_row * 4096 + k". A name that is
/// already in scope gets a suffix, so each function returns the name that it gave.
class Writer {
 public:
  using Values = std::vector<Value>;

  /// A part of an argument.
  struct Window {
    std::string name;
    std::string type;
  };

  template <typename... Parts>
  void line(const Parts&... parts) {
    body_ += concatenate(std::string(2 * scopes_.size() + 2, ' '), parts..., '\n');
  }
  template <typename... Parts>
  void comment(const Parts&... parts) {
    line("// ", parts...);
  }

  /// `%name = operation`.
  std::string define(const std::string& name, const std::string& operation);
  std::string let(const std::string& name, const std::string& expression);
  /// Of expressions separated by commas.
  std::string least(const std::string& name, const std::string& expressions);
  std::string greatest(const std::string& name, const std::string& expressions);
  /// A name for the value of an expression, which is `name` only if it needs a new one.
  std::string index(const std::string& name, const std::string& expression);
  /// Whether two expressions are equal, as an i1.
  std::string equal(const std::string& name, const std::string& left, const std::string& right);
  /// An integer from global memory, as an index.
  std::string read(const std::string& name, const Array& array, const std::string& expression);

  /// `body` takes the carried values and returns their next. The bounds are expressions.
  Values loop(const std::string& counter, const std::string& from, const std::string& to,
              Index step, const Values& carried, const std::function<Values(const Values&)>& body);
  void loop(const std::string& counter, const std::string& from, const std::string& to, Index step,
            const std::function<void()>& body);

  /// `condition` is the name of an i1.
  void branch(const std::string& condition, const std::function<void()>& if_true,
              const std::function<void()>& if_false);

  /// A vector or a matrix that starts at the element `offset`, an expression.
  Window window(const std::string& name, const Array& array, const std::string& offset,
                const std::vector<Extent>& extents);
  Value load(const std::string& name, const Array& array, const std::string& offset,
             const std::vector<Extent>& extents, Padding padding = Padding::none);
  void store(const Value& value, const Array& array, const std::string& offset,
             const std::vector<Extent>& extents);

  Value empty(const std::string& name, const std::vector<Index>& sizes, const std::string& element);
  Value filled(const std::string& name, const Value& like, const std::string& literal);
  /// An elementwise operation, such as "arith.mulf".
  Value apply(const std::string& name, const char* operation, const Values& operands);
  Value convert(const std::string& name, const char* operation, const Value& from,
                const std::string& element);
  /// An operation with `ins` and `outs`, whose result has the type of `out`.
  Value structured(const std::string& name, const std::string& operation, const Values& inputs,
                   const Value& out, const std::string& attributes = {});
  /// Repeats a vector along `dimension` of a matrix.
  Value broadcast(const Value& vector, const Value& like, int dimension);
  /// Of values that are not negative.
  Value maximum(const std::string& name, const Value& matrix, int dimension);

  /// The constants, and then all that was written.
  std::string text() const;

 private:
  std::string claim(const std::string& name);
  std::string affine(const char* operation, const std::string& expressions) const;

  std::string body_;
  std::vector<std::string> constants_;
  std::vector<std::vector<std::string>> scopes_ = {{}};
};

}  // namespace tilefold::ascend::detail
