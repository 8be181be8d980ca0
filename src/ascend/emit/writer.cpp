#include "ascend/emit/writer.hpp"

#include <algorithm>

namespace tilefold::ascend::detail {
namespace {

bool is_digit(unsigned char c) { return std::isdigit(c) != 0; }
bool in_name(unsigned char c) { return std::isalnum(c) != 0 || c == '_'; }

template <typename Items, typename Print>
std::string listed(const Items& items, const Print& print, const char* separator = ", ") {
  std::string text;
  for (const auto& item : items) text += concatenate(text.empty() ? "" : separator, print(item));
  return text;
}

std::string names_of(const Writer::Values& values) {
  return listed(values, [](const Value& it) { return concatenate('%', it.name); });
}

std::string types_of(const Writer::Values& values) {
  return listed(values, [](const Value& it) { return it.type(); });
}

std::string whole_sizes(const std::vector<Extent>& extents, const char* separator) {
  return listed(
      extents, [](const Extent& it) { return it.size; }, separator);
}

/// As in "?x256".
std::string used_sizes(const std::vector<Extent>& extents) {
  return listed(
      extents, [](const Extent& it) { return it.used.empty() ? concatenate(it.size) : "?"; }, "x");
}

bool is_whole(const std::vector<Extent>& extents) {
  return std::ranges::all_of(extents, [](const Extent& it) { return it.used.empty(); });
}

/// The offsets, sizes and steps of the part that is used.
std::string corner(const std::vector<Extent>& extents) {
  const std::string sizes = listed(extents, [](const Extent& it) {
    return it.used.empty() ? concatenate(it.size) : concatenate('%', it.used);
  });
  return extents.size() == 1 ? concatenate("[0] [", sizes, "] [1]")
                             : concatenate("[0, 0] [", sizes, "] [1, 1]");
}

std::string strides(const std::vector<Extent>& extents, Index row_length) {
  return extents.size() == 1 ? "[1]" : concatenate("[", row_length, ", 1]");
}

}  // namespace

std::string Value::type(const char* kind) const {
  if (sizes.empty()) return element;
  const auto print = [](Index size) { return size == dynamic_size ? "?" : concatenate(size); };
  return concatenate(kind, "<", listed(sizes, print, "x"), "x", element, ">");
}

std::string Writer::claim(const std::string& name) {
  const auto is_taken = [&](const std::string& candidate) {
    return std::ranges::any_of(
        scopes_, [&](const auto& scope) { return std::ranges::count(scope, candidate) > 0; });
  };
  std::string free = name;
  for (int i = 2; is_taken(free); ++i) free = concatenate(name, "_", i);
  return scopes_.back().emplace_back(free);
}

std::string Writer::define(const std::string& name, const std::string& operation) {
  std::string given = claim(name);
  line("%", given, " = ", operation);
  return given;
}

std::string Writer::affine(const char* operation, const std::string& expressions) const {
  std::vector<std::string> symbols;
  for (auto at = expressions.begin(); at != expressions.end();) {
    const auto begin = std::find_if(at, expressions.end(), in_name);
    at = std::find_if_not(begin, expressions.end(), in_name);
    const std::string word(begin, at);
    if (word.empty() || is_digit(word[0]) || word == "mod" || word.ends_with("div")) continue;
    if (std::ranges::count(symbols, word) == 0) symbols.push_back(word);
  }
  return concatenate("affine.", operation, " affine_map<()[", listed(symbols, std::identity()),
                     "] -> (", expressions, ")>()[",
                     listed(symbols, [](const auto& it) { return concatenate('%', it); }), "]");
}

std::string Writer::let(const std::string& name, const std::string& expression) {
  return define(name, affine("apply", expression));
}

std::string Writer::least(const std::string& name, const std::string& expressions) {
  return define(name, affine("min", expressions));
}

std::string Writer::greatest(const std::string& name, const std::string& expressions) {
  return define(name, affine("max", expressions));
}

std::string Writer::index(const std::string& name, const std::string& expression) {
  if (!std::ranges::all_of(expression, in_name)) return let(name, expression);
  if (!is_digit(expression[0])) return expression;
  if (std::ranges::count(constants_, expression) == 0) constants_.push_back(expression);
  return concatenate('c', expression);
}

std::string Writer::equal(const std::string& name, const std::string& left,
                          const std::string& right) {
  const std::string first = index(name + "_left", left);
  const std::string second = index(name + "_right", right);
  return define(name, concatenate("arith.cmpi eq, %", first, ", %", second, " : index"));
}

std::string Writer::read(const std::string& name, const Array& array,
                         const std::string& expression) {
  const std::string at = index(name + "_at", expression);
  const std::string word = define(
      concatenate(name, "_", array.element),
      concatenate("memref.load %", array.name, "[%", at, "] : memref<?x", array.element, ">"));
  return define(name, concatenate("arith.index_cast %", word, " : ", array.element, " to index"));
}

Writer::Values Writer::loop(const std::string& counter, const std::string& from,
                            const std::string& to, Index step, const Values& carried,
                            const std::function<Values(const Values&)>& body) {
  const std::string first = index(counter + "_from", from);
  const std::string end = index(counter + "_to", to);
  const std::string stride = index({}, concatenate(step));
  Values results = carried;
  for (Value& result : results) result.name = claim(result.name + "_after");
  scopes_.emplace_back();
  std::string head =
      concatenate("scf.for %", claim(counter), " = %", first, " to %", end, " step %", stride);
  Values inner = carried;
  if (!carried.empty()) {
    for (Value& value : inner) value.name = claim(value.name + "_so_far");
    const std::string pairs = listed(inner, [&](const Value& it) {
      return concatenate("%", it.name, " = %", carried[&it - inner.data()].name);
    });
    head = concatenate(names_of(results), " = ", head, " iter_args(", pairs, ") -> (",
                       types_of(carried), ")");
  }
  body_ += concatenate(std::string(2 * scopes_.size(), ' '), head, " {\n");
  const Values next = body(inner);
  if (!next.empty()) line("scf.yield ", names_of(next), " : ", types_of(next));
  scopes_.pop_back();
  line("}");
  return results;
}

void Writer::loop(const std::string& counter, const std::string& from, const std::string& to,
                  Index step, const std::function<void()>& body) {
  loop(counter, from, to, step, {}, [&](const Values& none) {
    body();
    return none;
  });
}

void Writer::branch(const std::string& condition, const std::function<void()>& if_true,
                    const std::function<void()>& if_false) {
  const auto region = [&](const std::function<void()>& body) {
    scopes_.emplace_back();
    body();
    scopes_.pop_back();
  };
  line("scf.if %", condition, " {");
  region(if_true);
  line("} else {");
  region(if_false);
  line("}");
}

Writer::Window Writer::window(const std::string& name, const Array& array,
                              const std::string& offset, const std::vector<Extent>& extents) {
  const std::string steps = strides(extents, array.row_length);
  const auto type = [&](const std::string& sizes) {
    return concatenate("memref<", sizes, "x", array.element, ", strided<", steps, ", offset: ?>>");
  };
  const std::string at = index(name + "_at", offset);
  Window whole{{}, type(whole_sizes(extents, "x"))};
  whole.name = define(name + "_global",
                      concatenate("memref.reinterpret_cast %", array.name, " to offset: [%", at,
                                  "], sizes: [", whole_sizes(extents, ", "), "], strides: ", steps,
                                  " : memref<?x", array.element, "> to ", whole.type));
  if (is_whole(extents)) return whole;
  const std::string part = type(used_sizes(extents));
  return {define(name + "_used", concatenate("memref.subview %", whole.name, corner(extents), " : ",
                                             whole.type, " to ", part)),
          part};
}

Value Writer::load(const std::string& name, const Array& array, const std::string& offset,
                   const std::vector<Extent>& extents, Padding padding) {
  const Window from = window(name, array, offset, extents);
  Window buffer{{}, concatenate("memref<", whole_sizes(extents, "x"), "x", array.element, ">")};
  buffer.name = define(name + "_buffer", "memref.alloc() : " + buffer.type);
  if (padding == Padding::zeros) {
    const std::string zero = define("zero", "arith.constant 0.0 : " + array.element);
    line("linalg.fill ins(%", zero, " : ", array.element, ") outs(%", buffer.name, " : ",
         buffer.type, ")");
  }
  Window to = buffer;
  if (!is_whole(extents)) {
    to.type = concatenate("memref<", used_sizes(extents), "x", array.element, ", strided<",
                          strides(extents, extents.back().size), ">>");
    to.name = define(name + "_corner", concatenate("memref.subview %", buffer.name, corner(extents),
                                                   " : ", buffer.type, " to ", to.type));
  }
  line("memref.copy %", from.name, ", %", to.name, " : ", from.type, " to ", to.type);
  Value value{define(name, concatenate("bufferization.to_tensor %", buffer.name,
                                       " restrict writable : ", buffer.type)),
              {},
              array.element};
  for (const Extent& extent : extents) value.sizes.push_back(extent.size);
  return value;
}

void Writer::store(const Value& value, const Array& array, const std::string& offset,
                   const std::vector<Extent>& extents) {
  const Window to = window(array.name, array, offset, extents);
  Window from{value.name, value.type()};
  if (!is_whole(extents)) {
    from.type = concatenate("tensor<", used_sizes(extents), "x", value.element, ">");
    from.name = define(value.name + "_kept",
                       concatenate("tensor.extract_slice %", value.name, corner(extents), " : ",
                                   value.type(), " to ", from.type));
  }
  line("bufferization.materialize_in_destination %", from.name, " in writable %", to.name, " : (",
       from.type, ", ", to.type, ") -> ()");
}

Value Writer::empty(const std::string& name, const std::vector<Index>& sizes,
                    const std::string& element) {
  Value value{{}, sizes, element};
  value.name = define(name + "_empty", "tensor.empty() : " + value.type());
  return value;
}

Value Writer::filled(const std::string& name, const Value& like, const std::string& literal) {
  const Value scalar{
      define(name + "_value", concatenate("arith.constant ", literal, " : ", like.element)),
      {},
      like.element};
  return structured(name, "linalg.fill", {scalar}, empty(name, like.sizes, like.element));
}

Value Writer::apply(const std::string& name, const char* operation, const Values& operands) {
  Value result = operands.front();
  result.name = define(name, concatenate(operation, " ", names_of(operands), " : ", result.type()));
  return result;
}

Value Writer::convert(const std::string& name, const char* operation, const Value& from,
                      const std::string& element) {
  Value result{{}, from.sizes, element};
  result.name = define(
      name, concatenate(operation, " %", from.name, " : ", from.type(), " to ", result.type()));
  return result;
}

Value Writer::structured(const std::string& name, const std::string& operation,
                         const Values& inputs, const Value& out, const std::string& attributes) {
  Value result = out;
  result.name =
      define(name, concatenate(operation, " ins(", names_of(inputs), " : ", types_of(inputs),
                               ") outs(%", out.name, " : ", out.type(), ") ",
                               attributes.empty() ? "-> " + out.type() : attributes));
  return result;
}

Value Writer::broadcast(const Value& vector, const Value& like, int dimension) {
  const std::string name = vector.name + "_repeated";
  return structured(name, "linalg.broadcast", {vector}, empty(name, like.sizes, vector.element),
                    concatenate("dimensions = [", dimension, "]"));
}

Value Writer::maximum(const std::string& name, const Value& matrix, int dimension) {
  const Value least_value =
      filled(name + "_start", {{}, {matrix.sizes[1 - dimension]}, matrix.element}, "0.0");
  return structured(name, "linalg.reduce {arith.maximumf}", {matrix}, least_value,
                    concatenate("dimensions = [", dimension, "]"));
}

std::string Writer::text() const {
  std::string text;
  for (const std::string& value : constants_) {
    text += concatenate("    %c", value, " = arith.constant ", value, " : index\n");
  }
  return text + body_;
}

}  // namespace tilefold::ascend::detail
