// Headers that no well-behaved tool writes.
#include "checkpoint/npy.hpp"
#include "checkpoint/safetensors.hpp"
#include "tests/checkpoint/files.hpp"

namespace tilefold::test {
namespace {

using Limits = Files;

template <typename... Numbers>
std::string raw(Numbers... numbers) {
  return (std::string(reinterpret_cast<const char*>(&numbers), sizeof numbers) + ...);
}

std::string gguf_string(const std::string& text) { return raw(std::uint64_t{text.size()}) + text; }

std::string gguf_start(std::uint64_t tensors, std::uint64_t keys) {
  return std::string("GGUF").append(raw(3, tensors, keys));
}

/// A float32 vector.
std::string gguf_tensor(const std::string& name, std::int64_t size, std::int64_t offset) {
  return gguf_string(name) + raw(1, size, 0, offset);
}

std::string entry(const std::string& shape, const std::string& offsets,
                  const std::string& name = "a") {
  return '"' + name + R"(": {"dtype": "U8", "shape": [)" + shape + R"(], "data_offsets": [)" +
         offsets + "]}";
}

std::string repeated(const std::string& text, int count) {
  std::string result;
  while (count-- > 0) result += text;
  return result;
}

detail::Bytes bytes_of(const std::string& text) { return std::as_bytes(std::span(text)); }

TEST_F(Limits, Safetensors) {
  const auto file = [](const std::string& entries, std::size_t size = 0) {
    return safetensors_file('{' + entries + '}', size);
  };
  const std::pair<std::string, const char*> cases[] = {
      {raw(std::uint64_t{100'000'001}) + "{}", "over the limit of 100000000"},
      {raw(~std::uint64_t{0}) + "{}", "over the limit"},
      {file("\"a\":" + repeated("[", 100'000)), "nested deeper"},
      {file("\"a\":[" + std::string(4'000'001, ',')), "more values"},
      {file(entry(repeated("1,", 16) + '1', "0,1"), 1), "17 dimensions"},
      {file(entry("4294967296,4294967296", "0,0")), "2^48"},
      {file(entry("0,4611686018427387904,4", "0,0")), "2^48"},
      {file(entry("-1", "0,1"), 1), "non-negative"},
      {file(entry("1.0", "0,1"), 1), "non-negative"},
      {file(entry("1", "0,18446744073709551615"), 1), "non-negative"},
      {file(entry("1", "1,0"), 1), "a start and an end"},
      {file(entry("2", "0,1"), 1), "does not take"},
      {file(entry("1", "1,2"), 2), "gap"},
      {file(entry("2", "0,2") + ',' + entry("2", "1,3", "b"), 3), "overlaps"},
      {file(entry("2", "0,2") + ',' + entry("1,2", "0,2"), 2), "twice"},
      {file(entry("1", "0,1"), 2), "its header says"},
      {file(entry("1", "0,1", std::string(1025, 'n')), 1), "1025 bytes"},
      {file(entry("1", "0,1", "\xFF"), 1), "not valid JSON"},
      {file(entry("2", "0,1", "\\u001b[2J"), 1), "'\\x1b[2J'"},
      {file("\"a\": 1"), "no valid dtype"}};
  for (const auto& test : cases) {
    EXPECT_TRUE(refuses([&] { Checkpoint(write("x.safetensors", test.first)); }, test.second));
  }
}

TEST_F(Limits, Gguf) {
  constexpr std::uint64_t huge = std::uint64_t{1} << 63;
  constexpr std::uint64_t one = 1;
  const std::string key = gguf_start(0, 1) + gguf_string("k");
  const std::string padding(256, '\0');
  const std::pair<std::string, const char*> cases[] = {
      {gguf_start(huge, 0), "tensors, and the limit is 1000000"},
      {gguf_start(0, huge), "metadata keys"},
      {gguf_start(1'000'000, 0), "truncated"},
      {gguf_start(0, 1) + raw(~std::uint64_t{0}), "over the limit"},
      {key + raw(9, 0, huge), "array elements"},
      {key + raw(9) + repeated(raw(9, one), 1000), "nested deeper"},
      {key + raw(13), "unknown type 13"},
      {gguf_start(0, 2) + repeated(gguf_string("k") + raw(4, 1), 2), "'k' twice"},
      {gguf_start(0, 2) + repeated(gguf_string("k") + raw(9, 8, one - 1), 2), "'k' twice"},
      {gguf_start(0, 1) + gguf_string(std::string(65'536, 'k')), "key has 65536 bytes"},
      {gguf_start(1, 0) + gguf_string(std::string(1025, 't')), "name has 1025 bytes"},
      {gguf_start(0, 1) + gguf_string("general.alignment") + raw(4, 0), "general.alignment"},
      {gguf_start(1, 0) + gguf_string("t") + raw(-1), "dimensions"},
      {gguf_start(1, 0) + gguf_tensor("t", -1, 0), "negative"},
      {gguf_start(1, 0) + gguf_tensor("t", 1, -32), "bytes before a tensor"},
      {gguf_start(1, 0) + gguf_tensor("t", 1, 4) + padding, "not aligned"},
      {gguf_start(2, 0) + gguf_tensor("t", 9, 0) + gguf_tensor("u", 1, 32) + padding, "overlaps"},
      {gguf_start(2, 0) + gguf_tensor("t", 1, 0) + gguf_tensor("t", 1, 32) + padding, "twice"},
      {gguf_start(1, 0) + gguf_string("t") + raw(1, one, 39, one), "whole blocks"},
      {std::string("GGUF").append(raw(1)), "version 1"}};
  for (const auto& test : cases) {
    EXPECT_TRUE(refuses([&] { Checkpoint(write("x.gguf", test.first)); }, test.second));
  }
}

TEST_F(Limits, GgufAlignmentNeedOnlyBeAMultipleOfEight) {
  std::string file =
      gguf_start(1, 1) + gguf_string("general.alignment") + raw(4, 24) + gguf_tensor("t", 1, 24);
  file.resize((file.size() + 23) / 24 * 24 + 24 + 4);
  EXPECT_EQ(Checkpoint(write("x.gguf", file)).tensors().at(0).size_bytes, 4);
}

TEST_F(Limits, EveryTruncationIsNamed) {
  const std::string safetensors = safetensors_file('{' + entry("4", "0,4") + '}', 4);
  const std::string npy = detail::npy_header({2}) + raw(1.0F, 2.0F);
  std::string gguf = gguf_start(1, 0) + gguf_tensor("t", 1, 0);
  gguf.resize(64 + 4);
  const auto check = [](const std::string& file, std::size_t magic, const auto& parse) {
    parse(bytes_of(file));
    for (std::size_t size = magic; size < file.size(); ++size) {
      EXPECT_TRUE(refuses([&] { parse(bytes_of(file.substr(0, size))); }, "truncated")) << size;
    }
  };
  check(safetensors, 0, detail::parse_safetensors);
  check(npy, 6, detail::parse_npy);
  check(gguf, 4, [&](detail::Bytes file) { Checkpoint(write("x.gguf", detail::as_text(file))); });
}

TEST_F(Limits, ShardsStayInTheirFolder) {
  for (const std::string name : {"../x", "a/../../x", "..", "a/..", "/x", "", "x\\u0000"}) {
    const auto index = write("x.index.json", R"({"weight_map": {"a": ")" + name + "\"}}");
    EXPECT_TRUE(refuses([&] { Checkpoint{index}; }, "must be relative")) << name;
  }
}

TEST_F(Limits, AnIndexMustAgreeWithItsShards) {
  write("one", safetensors_file('{' + entry("1", "0,1") + '}', 1));
  write("none", safetensors_file("{}"));
  const std::pair<std::string, const char*> cases[] = {
      {R"("b": "one")", "does not hold it"},
      {R"("a": "one", "b": "./one")", "occurs twice"},
      {R"("a": "none")", "holds no tensor"},
      {R"("a": ".")", "not a regular file"}};
  for (const auto& test : cases) {
    const auto index = write("x.index.json", R"({"weight_map": {)" + test.first + "}}");
    EXPECT_TRUE(refuses([&] { Checkpoint{index}; }, test.second));
  }
}

}  // namespace
}  // namespace tilefold::test
