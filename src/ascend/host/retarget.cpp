#include "ascend/host/retarget.hpp"

#include <map>
#include <regex>

namespace tilefold::ascend::detail {
namespace {

constexpr std::array<std::string_view, 7> space_names = {"", "gm", "cbuf", "ca", "cb", "cc", "ub"};

bool has(std::string_view text, std::string_view part) { return text.find(part) != text.npos; }

void replace_all(std::string& text, std::string_view from, std::string_view to) {
  for (auto at = text.find(from); at != text.npos; at = text.find(from, at + to.size())) {
    text.replace(at, from.size(), to);
  }
}

/// The items of the list in brackets that opens at `open`.
std::vector<std::string> items_of(std::string_view text, std::size_t open) {
  std::vector<std::string> items = {""};
  int depth = 0;
  for (const char c : text.substr(open + 1)) {
    depth += int(has("(<[{", {&c, 1})) - int(has(")>]}", {&c, 1}));
    if (depth < 0) break;
    if (depth == 0 && c == ',') {
      items.emplace_back();
    } else if (c != ' ' || !items.back().empty()) {
      items.back() += c;
    }
  }
  if (items.back().empty()) items.pop_back();
  return items;
}

/// Of a scalar type of MLIR's or of LLVM's.
Index bits_in(const std::string& type) {
  if (type == "half" || type == "bfloat") return 16;
  if (type == "float") return 32;
  if (type == "double" || type == "index" || type.starts_with("ptr")) return 64;
  const std::size_t digit = type.find_first_of("123456789");
  if (digit == type.npos || digit > 2) fail("the runner does not know the type ", type);
  return std::stoi(type.substr(digit));
}

class KernelRewriter {
 public:
  explicit KernelRewriter(const Manifest& manifest) : manifest_(manifest) {}

  HostModule rewrite(std::string lowered) {
    for (std::size_t space = 1; space < space_names.size(); ++space) {
      replace_all(lowered, concatenate("#hivm.address_space<", space_names[space], ">"),
                  concatenate(space));
    }
    // The host never computes with 8-bit floats, and a manifest has them as bytes.
    for (const char* type : {"f8E4M3FN", "f8E5M2"}) replace_all(lowered, type, "i8");
    std::istringstream lines(lowered);
    for (std::string line; std::getline(lines, line);) {
      ++number_;
      line.erase(0, line.find_first_not_of(' '));
      if (line.starts_with("module")) {
        write("module {");
      } else if (line.starts_with("func.func")) {
        write_header(line);
      } else if (in_vector_function_) {
        write_vector_operation(line);
      } else if (has(line, "hivm.hir.")) {
        write_operation(line);
      } else if (!line.starts_with("annotation.mark")) {
        if (has(line, "call @") || has(line, "memref.load") || has(line, "memref.store")) mark();
        write(line);
      }
    }
    if (module_.entries[0].empty() && module_.entries[1].empty()) {
      fail("the kernel has no entry function '", manifest_.entry, "'");
    }
    module_.text.erase(module_.text.rfind('}'));
    for (const auto& [name, declaration] : declarations_) write(declaration);
    write("}");
    return std::move(module_);
  }

 private:
  template <typename... Parts>
  void write(const Parts&... parts) {
    module_.text += concatenate(parts..., '\n');
  }

  std::string define(const std::string& operation) {
    std::string name = concatenate("%host", values_++);
    write(name, " = ", operation);
    return name;
  }

  template <typename Number>
  std::string word(const Number& number) {
    return define(concatenate("arith.constant ", number, " : i64"));
  }

  /// A call to the hook, as an operation.
  std::string hook(const std::string& name, const std::vector<std::string>& arguments) {
    std::string values;
    std::string types;
    for (const std::string& argument : arguments) {
      values += (values.empty() ? "" : ", ") + argument;
      types += types.empty() ? "i64" : ", i64";
    }
    const std::string signature = concatenate("(", types, ") -> i64");
    declarations_[name] = concatenate("func.func private @", name, signature);
    return concatenate("func.call @", name, "(", values, ") : ", signature);
  }

  void mark() { write(hook("line", {word(number_)})); }

  std::string pipe(const std::string& name) {
    const auto* code = std::ranges::find(pipe_codes, name);
    if (code == pipe_codes.end()) unknown("the pipe " + name);
    return word(code - pipe_codes.begin());
  }

  [[noreturn]] void unknown(const std::string& what) const {
    fail(lowered_name, ":", number_, ": the runner does not know ", what);
  }

  /// `name`, a memref of `type` at a device address.
  void write_view(const std::string& name, const std::string& address, const std::string& sizes,
                  const std::string& type) {
    const std::vector<std::string> parts = items_of(type, type.find('<'));
    const std::string space = parts.size() > 1 ? parts.back() : concatenate(global_space);
    const std::string descriptor = concatenate("!llvm.struct<(ptr<", space, ">, ptr<", space,
                                               ">, i64, array<1 x i64>, array<1 x i64>)>");
    const std::string bytes = concatenate("memref<?xi8, ", space, ">");
    const std::string plain = concatenate("memref<", parts.front(), ", ", space, ">");
    const std::string pointer =
        define(concatenate("llvm.inttoptr ", address, " : i64 to !llvm.ptr<", space, ">"));
    // The library reads both of a descriptor's pointers, and takes them to be equal.
    std::string filled = define("llvm.mlir.zero : " + descriptor);
    for (const int place : {0, 1}) {
      filled = define(
          concatenate("llvm.insertvalue ", pointer, ", ", filled, "[", place, "] : ", descriptor));
    }
    const std::string memory = define(concatenate("builtin.unrealized_conversion_cast ", filled,
                                                  " : ", descriptor, " to ", bytes));
    const std::string zero = define("arith.constant 0 : index");
    const std::string view = define(
        concatenate("memref.view ", memory, "[", zero, "][", sizes, "] : ", bytes, " to ", plain));
    write(name, " = memref.cast ", view, " : ", plain, " to ", type);
  }

  /// `name`, a scalar of `type` from the low bits of the word `bits`.
  void write_scalar(const std::string& name, const std::string& type, std::string bits) {
    const std::string integer = concatenate("i", bits_in(type));
    if (integer != "i64") bits = define(concatenate("arith.trunci ", bits, " : i64 to ", integer));
    write(name, type == "index" ? " = arith.index_cast " : " = arith.bitcast ", bits, " : ",
          integer, " to ", type);
  }

  /// The reverse, for an operand of an intrinsic.
  std::string as_word(std::string value, const std::string& type) {
    if (type == "i64") return value;
    if (type.starts_with("!llvm.ptr"))
      return define(concatenate("llvm.ptrtoint ", value, " : ", type, " to i64"));
    const std::string integer = concatenate("i", bits_in(type));
    if (type != integer)
      value = define(concatenate("arith.bitcast ", value, " : ", type, " to ", integer));
    return define(concatenate("arith.extui ", value, " : ", integer, " to i64"));
  }

  void write_argument(const std::string& name, const std::string& type, std::size_t place) {
    const Argument& argument = manifest_.arguments[place];
    const bool is_array = type.starts_with("memref");
    const std::string shaped = is_array ? items_of(type, type.find('<')).front() : type;
    const std::string element = is_array ? shaped.substr(shaped.rfind('x') + 1) : type;
    if (is_array == argument.scalar.has_value() ||
        round_up(bits_in(element), 8) != argument.element_bytes() * 8 ||
        has(element, "f") != has(argument.type, "float")) {
      fail("the manifest has '", argument.name, "' as ", argument.scalar ? "a scalar" : "an array",
           " of ", argument.type, ", and the kernel takes ", is_array ? "an array" : "a scalar",
           " of ", element, " there");
    }
    if (!is_array) return write_scalar(name, type, define(hook("argument", {word(place)})));
    const auto dynamic = std::ranges::count(shaped, '?');
    if (dynamic > 1 || (dynamic == 1 && std::ranges::count(shaped, 'x') > 1)) {
      unknown("an argument of the shape " + shaped);
    }
    const std::string size =
        dynamic == 0 ? "" : define(concatenate("arith.constant ", argument.elements(), " : index"));
    write_view(name, word((place + 1) << argument_shift), size, type);
  }

  void write_header(const std::string& line) {
    in_vector_function_ = has(line, "hivm.vector_function");
    if (has(line, "hacc.entry")) return write_entry(line);
    // Only the 950's compiler knows the attributes that it gives.
    const std::string plain = line.substr(0, line.find(" attributes {"));
    if (!has(line, "hivm_regbaseintrins.")) return write(line);
    write(plain, line.ends_with('{') ? " {" : " attributes {llvm.emit_c_interface}");
  }

  void write_vector_operation(std::string line) {
    static const std::regex register_type(R"(vector<\w+>)");
    static const std::regex intrinsic(
        R"re((?:(%\w+) = )?"hivm_regbaseintrins.intr.hivm.([\w.]+)"(\([^)]*\)).* : (\(.*\)) -> (.*))re");
    if (has(line, "dense<")) unknown("a constant vector");
    line = std::regex_replace(line, register_type, "i64");
    std::smatch m;
    if (!std::regex_match(line, m, intrinsic)) {
      if (line == "return") write(hook(concatenate(register_prefix, "return"), {}));
      return write(line);
    }
    std::vector<std::string> operands = items_of(m.str(3), 0);
    const std::vector<std::string> types = items_of(m.str(4), 0);
    for (std::size_t i = 0; i < operands.size(); ++i)
      operands[i] = as_word(operands[i], types.at(i));
    if (m[1].matched && m[5] != "i64") unknown("the intrinsic " + m.str(2));
    write(m[1].matched ? m.str(1) + " = " : "",
          hook(concatenate(register_prefix, m.str(2)), operands));
  }

  void write_entry(const std::string& header) {
    const std::size_t open = header.find('(');
    const std::size_t at = header.find('@') + 1;
    const std::string function = header.substr(at, open - at);
    if (function != manifest_.entry && !function.starts_with(manifest_.entry + "_mix_ai")) {
      return write(header);
    }
    module_.entries.at(has(header, "func_core_type<AIC>") ? 0 : 1) = function;
    write("func.func @", function, "() {");

    const std::vector<std::string> parameters = items_of(header, open);
    const auto is_implicit = [](const std::string& it) {
      return has(it, "<ffts_base_address>") || has(it, "<sync_block_lock>") ||
             has(it, "<workspace>");
    };
    const std::size_t listed = manifest_.arguments.size();
    const std::size_t taken = parameters.size() - std::ranges::count_if(parameters, is_implicit);
    const std::size_t grid = has(header, "WorkspaceArgIdx") ? manifest_.grid.size() : 0;
    if (taken != listed + grid) {
      fail("the manifest has ", listed, " arguments, and the kernel takes ", Index(taken - grid));
    }
    std::size_t place = 0;
    for (const std::string& parameter : parameters) {
      const std::size_t colon = parameter.find(": ");
      const std::string name = parameter.substr(0, colon);
      const std::string type = parameter.substr(colon + 2, parameter.find(" {") - colon - 2);
      if (!is_implicit(parameter)) {
        place < listed ? write_argument(name, type, place)
                       : write_scalar(name, type, word(manifest_.grid.at(place - listed)));
        ++place;
      } else if (type.starts_with("memref")) {
        write_view(name, word(has(parameter, "<workspace>") ? (listed + 1) << argument_shift : 0),
                   define("arith.constant 0 : index"), type);
      }
    }
  }

  void write_operation(const std::string& line) {
    static const std::regex buffer(
        R"((%\w+) = hivm.hir.pointer_cast\((%\w+)\) *(?:\[(.*)\] )?(?:\{.*\} )?: (memref<.*))");
    static const std::regex flag(
        R"(hivm.hir.(\w+_flag)\[<PIPE_(\w+)>, <PIPE_(\w+)>, (?:<EVENT_ID(\d)>|(%\w+))\].*)");
    static const std::regex barrier(R"(hivm.hir.pipe_barrier\[<PIPE_(\w+)>\].*)");
    static const std::regex cross(
        R"(hivm.hir.(sync_block_\w+)\[<\w+>, <PIPE_(\w+)>, <PIPE_(\w+)>\] flag = (%?\w+).*)");
    static const std::regex query(R"((%\w+) = hivm.hir.(get_\w+) .*-> i64.*)");
    std::smatch m;
    if (std::regex_match(line, m, buffer)) return write_view(m[1], m[2], m[3], m[4]);
    if (line.starts_with("hivm.hir.set_ffts_base_addr")) return;
    // A 950's kernel sets these so that conversions follow their own flags, as they do here.
    if (line.starts_with("hivm.hir.set_ctrl") && (has(line, "ctrl[48]") || has(line, "ctrl[60]")))
      return;
    mark();
    if (std::regex_match(line, m, flag)) {
      write(hook(m[1], {pipe(m[2]), pipe(m[3]), m[5].matched ? m.str(5) : word(m.str(4))}));
    } else if (std::regex_match(line, m, barrier)) {
      write(hook("pipe_barrier", {pipe(m[1])}));
    } else if (std::regex_match(line, m, cross)) {
      const Reach reach = has(line, "INTER_BLOCK")      ? Reach::kind
                          : has(line, "INTER_SUBBLOCK") ? Reach::pair
                                                        : Reach::cluster;
      write(hook(m[1], {pipe(m[m[1] == "sync_block_set" ? 2 : 3]),
                        m.str(4)[0] == '%' ? m.str(4) : word(m.str(4)), word(int(reach))}));
    } else if (std::regex_match(line, m, query)) {
      write(m.str(1), " = ", hook(m[2], {}));
    } else if (line.starts_with("hivm.hir.set_mask_norm")) {
      write(hook("set_mask_norm", {}));
    } else if (line.starts_with("hivm.hir.dcci")) {
      write(hook("dcci", {}));
    } else {
      const std::size_t at = line.find("hivm.hir.");
      unknown(line.substr(at, line.find_first_of(" ([", at) - at));
    }
  }

  const Manifest& manifest_;
  HostModule module_;
  std::map<std::string, std::string> declarations_;
  int number_ = 0;
  int values_ = 0;
  bool in_vector_function_ = false;
};

/// The type at the start of a parameter, without its attributes.
std::string type_of(const std::string& parameter) {
  return parameter.substr(
      0, parameter.find(' ', parameter.starts_with("ptr addrspace") ? sizeof "ptr" : 0));
}

/// Defines a declared function as a call to the hook, with its arguments' bits in words.
std::string stub_for(const std::string& declaration) {
  const std::size_t at = declaration.find('@');
  const std::size_t open = declaration.find('(', at);
  const std::string name = declaration.substr(at + 1, open - at - 1);
  const std::size_t result_at = declaration.rfind(' ', at - 2) + 1;
  std::string result = declaration.substr(result_at, at - 1 - result_at);
  if (result.starts_with("addrspace")) result = "ptr " + result;

  std::string parameters;
  std::string body;
  const std::vector<std::string> items = items_of(declaration, open);
  for (std::size_t i = 0; i < items.size(); ++i) {
    const std::string type = type_of(items[i]);
    parameters += concatenate(i == 0 ? "" : ", ", type, " %a", i);
    body += concatenate("  %p", i, " = getelementptr i64, ptr %words, i64 ", i,
                        "\n  store i64 0, ptr %p", i, "\n  store ", type, " %a", i, ", ptr %p", i,
                        "\n");
  }
  // Any function with another result is unknown, and the hook does not return from it.
  const std::string end = result == "void"  ? "ret void"
                          : result == "i64" ? "ret i64 %result"
                                            : "unreachable";
  const std::string text = name.starts_with("device.") ? name.substr(sizeof "device") : name;
  return concatenate("@name.", name, " = private constant [", text.size() + 1, " x i8] c\"", text,
                     "\\00\"\ndefine internal ", result, " @", name, "(", parameters,
                     ") {\n  %words = alloca i64, i64 ", items.size() + 1, "\n", body,
                     "  %hook = load ptr, ptr @", hook_symbol,
                     "\n  %result = call i64 %hook(ptr @name.", name, ", ptr %words)\n  ", end,
                     "\n}\n");
}

/// A load or a store of device memory asks the hook where that is on the host. The library also
/// loads through null pointers to operands that it goes on to ignore, and those loads give zeros.
std::string redirected(const std::string& line, int number) {
  static const std::regex access(
      R"((  (?:%\S+ = load|(store)) (?:volatile )?(ptr addrspace\(\d+\)|\w+)[^,]*, ))"
      R"((ptr (?:addrspace\((\d+)\) )?.*?), align.*)");
  const bool is_load = has(line, " = load ");
  std::smatch m;
  if (!(is_load || line.starts_with("  store ")) || !std::regex_match(line, m, access) ||
      !(is_load || m[5].matched)) {
    return line + '\n';
  }
  const std::string name = concatenate("%access.", number);
  const std::string place =
      m[5].matched
          ? concatenate(name, ".at = ptrtoint ", m.str(4), " to i64\n", name,
                        ".host = call i64 @scalar(i64 ", m.str(5), ", i64 ", name, ".at, i64 ",
                        divide_up(bits_in(m[3]), 8), ", i64 ", int(!is_load), ")\n", name,
                        " = inttoptr i64 ", name, ".host to ptr\n")
          : concatenate(name, ".null = icmp ult ", m.str(4), ", inttoptr (i64 4096 to ptr)\n", name,
                        " = select i1 ", name, ".null, ptr @zeros, ", m.str(4), "\n");
  return concatenate(place, m.str(1), "ptr ", name, ", align 1\n");
}

/// LLVM calls the function to round to bfloat16, and older C runtimes lack it.
constexpr const char* prelude = R"(
@zeros = private constant [64 x i8] zeroinitializer
define bfloat @__truncsfbf2(float %value) {
  %bits = bitcast float %value to i32
  %top = lshr i32 %bits, 16
  %odd = and i32 %top, 1
  %half = add i32 %odd, 32767
  %sum = add i32 %bits, %half
  %rounded = lshr i32 %sum, 16
  %short = trunc i32 %rounded to i16
  %result = bitcast i16 %short to bfloat
  ret bfloat %result
}
)";

}  // namespace

HostModule retarget_kernel(const std::string& lowered, const Manifest& manifest) {
  return KernelRewriter(manifest).rewrite(lowered);
}

std::string retarget_linked(const std::string& linked) {
  std::string text = concatenate("@", hook_symbol, " = global ptr null\n", prelude,
                                 stub_for("declare i64 @scalar(i64, i64, i64, i64)"));
  std::istringstream lines(linked);
  int number = 0;
  for (std::string line; std::getline(lines, line); ++number) {
    if (line.starts_with("target ") || line.starts_with("source_filename")) continue;
    replace_all(line, "@llvm.hivm.", "@device.");
    // MLIR's calls do not extend narrow integers.
    replace_all(line, " zeroext", "");
    replace_all(line, " signext", "");
    if (line.starts_with("attributes ")) {
      text += line.substr(0, line.find('{')) + "{ nounwind }\n";
    } else if (line.starts_with("declare ") && !has(line, "@llvm.")) {
      text += stub_for(line);
    } else {
      text += redirected(line, number);
    }
  }
  return text;
}

}  // namespace tilefold::ascend::detail
