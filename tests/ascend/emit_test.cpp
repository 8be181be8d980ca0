// What `emit` decides without the compiler. compiled/emitted_test.cpp compiles and runs the
// kernels.
#include <gtest/gtest.h>

#include <cstring>
#include <set>
#include <utility>

#include "ascend/emit/manifest.hpp"
#include "tests/ascend/layers.hpp"
#include "tilefold/ascend.hpp"

namespace tilefold::ascend {
namespace {

using TileSpan = std::array<std::int32_t, 4>;  // first row, rows, first column, columns

/// Each core's tiles, by following schedule.bin as the kernel does.
std::vector<std::vector<TileSpan>> scheduled_tiles(const Chip& chip, const MatmulShape& shape,
                                                   const EmitOptions& options = {}) {
  const std::string bytes = emit(chip, shape, options).at(2).contents;
  std::vector<std::array<std::int32_t, 4>> table(bytes.size() / sizeof(TileSpan));
  std::memcpy(table.data(), bytes.data(), bytes.size());
  std::vector<std::vector<TileSpan>> cores(chip.cube_cores);
  for (int core = 0; core < chip.cube_cores; ++core) {
    for (int block = table.at(core)[0]; block < table[core][1]; ++block) {
      for (int tile = table.at(block)[0]; tile < table[block][1]; ++tile) {
        cores[core].push_back(
            {table[block][2], table[block][3], table.at(tile)[2], table[tile][3]});
      }
    }
  }
  return cores;
}

TEST(Emit, AnMxScheduleSlidesItsWindowAndSplitsTheLastRound) {
  // 65 by 16 tiles of 128x256: 32 rounds, and 16 tiles that are left for 32 cores.
  const auto cores =
      scheduled_tiles(find_chip("ascend950"), {Format::mxfp4, 8320, 4096, 4096},
                      {.tiling = {.resident_a = false, .rows = 128, .columns = 256}});
  for (int core = 0; core < 32; ++core) {
    ASSERT_EQ(cores[core].size(), 33U);
    EXPECT_EQ(cores[core].front(), (TileSpan{core % 4 * 128, 128, core / 4 * 256, 256}));
    EXPECT_EQ(cores[core].back(), (TileSpan{8192, 128, core * 128, 128}));
  }
}

TEST(Emit, AScheduleCoversEveryValueOnce) {
  for (const MatmulShape& shape : {MatmulShape{Format::mxfp8_e4m3, 1, 1, 64},
                                   {Format::mxfp4, 333, 1001, 128},
                                   {Format::int8, 700, 3333, 100}}) {
    std::vector<int> visits(shape.m * shape.n);
    for (const auto& tiles : scheduled_tiles(find_chip("ascend950"), shape)) {
      for (const auto& [row, rows, column, columns] : tiles) {
        ASSERT_LE(column + columns, shape.n);
        for (int i = 0; i < rows * columns; ++i) {
          ++visits.at((row + i / columns) * shape.n + column + i % columns);
        }
      }
    }
    EXPECT_EQ(std::ranges::count(visits, 1), shape.m * shape.n);
  }
}

/// The number that follows the first `text` in `source` from `at`, which moves past that text.
std::int64_t number_after(const std::string& source, const std::string& text, std::size_t& at) {
  at = source.find(text, at);
  if (at == std::string::npos) throw Error("the source has no " + text);
  at += text.size();
  return std::stoll(source.substr(at, 20));
}

// The device library's faulty branch is taken if the columns to multiply are fewer than the buffer
// has, and their fractals are at least as many as the buffer has along K.
TEST(Emit, NoRealLayerReachesTheFaultyLoadOfTheDeviceLibrary) {
  int widened = 0;
  for (const char* name : {"ascend910b1", "ascend910b3"}) {
    for (const MatmulShape& shape : real_layers()) {
      const std::string source = emit(find_chip(name), shape).at(0).contents;
      std::size_t at = source.find("%widened = affine.min");
      const std::int64_t threshold = number_after(source, "(columns ceildiv 16) floordiv ", at);
      const std::int64_t full = number_after(source, ") * ", at);
      const std::int64_t along_k =
          number_after(source, "%w_slice_buffer = memref.alloc() : memref<", at);
      const std::int64_t along_n = number_after(source, "x", at);
      ASSERT_NE(source.find("%multiplied : tensor<", at), std::string::npos);
      std::set<std::int64_t> widths;
      for (const auto& tiles : scheduled_tiles(find_chip(name), shape)) {
        for (const TileSpan& tile : tiles) widths.insert(tile[3]);
      }
      for (const std::int64_t columns : widths) {
        const std::int64_t multiplied = (columns + 15) / 16 >= threshold ? full : columns;
        const std::int64_t fractals = (multiplied + 15) / 16;
        EXPECT_TRUE(fractals == along_n || fractals < along_k)
            << source.substr(0, source.find('\n'));
        widened += int(multiplied > columns);
      }
    }
  }
  EXPECT_GT(widened, 0);
}

TEST(Emit, AStepChangesTheKernelOrSaysWhoDecides) {
  for (const auto& [chip, shape, silent] :
       {std::tuple{"ascend910b1", MatmulShape{Format::int8, 1100, 4096, 1024}, std::set{4, 5, 6}},
        {"ascend950", {Format::mxfp4, 1100, 8192, 2048}, {4, 5}}}) {
    std::string before;
    for (int step = 0; step <= last_step; ++step) {
      SCOPED_TRACE(std::string(chip) + " at step " + std::to_string(step));
      const auto files = emit(find_chip(chip), shape, {.tiling = {step, {}, 128, 256, 256}});
      const std::string kernel = files[0].contents + files[2].contents;
      const std::vector<std::string> notes = detail::parse_manifest(files[1].contents).notes;
      EXPECT_EQ(std::exchange(before, kernel) == kernel, silent.contains(step));
      ASSERT_EQ(notes.size(), silent.count(step));
      for (const std::string& note : notes) EXPECT_NE(note.find("the compiler"), std::string::npos);
    }
  }
}

template <typename Call>
void expect_reason(const Call& call, const std::string& reason) {
  try {
    call();
    ADD_FAILURE() << "nothing was refused for: " << reason;
  } catch (const Error& error) {
    EXPECT_NE(std::string(error.what()).find(reason), std::string::npos) << error.what();
  }
}

TEST(Emit, RefusesWithTheReason) {
  const auto refuses = [](const char* chip, const MatmulShape& shape, const EmitOptions& options,
                          const std::string& reason) {
    expect_reason([&] { emit(find_chip(chip), shape, options); }, reason);
  };
  const MatmulShape w8a8{Format::int8, 512, 512, 1000};
  const MatmulShape mx{Format::mxfp4, 512, 512, 1088};
  refuses("ascend910b1", mx, {}, "cannot multiply mxfp4");
  refuses("ascend910b1", w8a8, {.tiling = {.rows = 256, .columns = 256}}, "bytes of L0C");
  refuses("ascend910b1", w8a8, {.groups = 2}, "need a grouped kernel");
  refuses("ascend910b1", w8a8, {KernelKind::grouped, 0}, "0 groups");
  refuses("ascend910b1", {Format::int8, 8, 7, 8}, {KernelKind::swiglu}, "needs it even");
  refuses("ascend910b1", w8a8, {.kind = KernelKind::swiglu, .tiling = {.columns = 96}},
          "multiple of 64");
  refuses("ascend910b1", {Format::int8, 512, 1 << 20, 8}, {KernelKind::swiglu}, "do not fit UB");
  refuses("ascend910b1", w8a8, {.target = "Ascend910B3"}, "Ascend910_9382");
  refuses("ascend910b3", w8a8, {.target = "Ascend950PR_9589"}, "cannot have the target");
  refuses("ascend950", {Format::q4_k, 8, 8, 256}, {}, "int8 or an MX format");
  refuses("ascend950", mx, {KernelKind::grouped}, "take int8");
  refuses("ascend950", {Format::mxfp4, 8, 8, 96}, {}, "multiple of 64");
  refuses("ascend950", {Format::mxfp4, 512, 512, 1024}, {.tiling = {.rows = 256, .columns = 256}},
          "bytes of UB; a 240x256 tile fits");
  refuses("ascend910b1", w8a8, {.tiling = {.scale_depth = 1024}}, "no scale depth");
  refuses("ascend950", mx, {.weights = WeightLayout::nz}, "for int8 weights");
  refuses("ascend910b1", w8a8, {.kind = KernelKind::grouped_k, .weights = WeightLayout::nz},
          "must be ND");
  refuses("ascend910b1", w8a8, {.kind = KernelKind::grouped_k, .tiling = {.resident_a = true}},
          "streams A");
  refuses("ascend910b1", w8a8, {.output_format = Format::float32}, "cannot be float32");
  refuses("ascend910b1", w8a8, {.kind = KernelKind::all_to_all, .exchange = {1}}, "two ranks");
  refuses("ascend910b1", w8a8, {.kind = KernelKind::all_to_all, .exchange = {3}},
          "each of 3 ranks");
  refuses("ascend910b1", w8a8, {.kind = KernelKind::all_to_all, .weights = WeightLayout::nz},
          "multiple of 32");
}

TEST(Manifest, ReadsWhatItWritesAndRefusesWhatItDoesNotUnderstand) {
  const std::string text =
      emit(find_chip("ascend910b3"), {Format::int8, 5, 6, 7}, {KernelKind::swiglu, 3})
          .at(1)
          .contents;
  EXPECT_EQ(to_json(detail::parse_manifest(text)), text);
  EXPECT_EQ(to_json(detail::parse_manifest("\xef\xbb\xbf" + text)), text);
  const std::string exchange = emit(find_chip("ascend910b3"), {Format::int8, 5, 6, 8},
                                    {.kind = KernelKind::all_to_all, .tiling = {4}})
                                   .at(1)
                                   .contents;
  EXPECT_EQ(to_json(detail::parse_manifest(exchange)), exchange);
  for (const auto& [from, to, reason] :
       {std::array<std::string, 3>{"\"grid\"", "\"gird\"", "'gird' is unknown"},
        {"[20,1,1]", "[20]", "three sizes"},
        {"[20,1,1]", "[20,0,1]", "positive integers"},
        {"[5,7]", "[5,7.5]", "the shape of 'a'"},
        {"[5,7]", "[4294967296,4294967296]", "the shape of 'a'"},
        {"\"kernel.mlir\"", "\"../kernel.mlir\"", "must be of letters"},
        {"\"a_scales\"", "\"a\"", "two arguments are named 'a'"},
        {"\"int64\"", "\"long\"", "has the type 'long'"},
        {"\"workspace\"", "\"scratch\"", "input, output or workspace"},
        {"\"workspace\"", "null", "the value of 'role'"},
        {"\"ascend910b3\"", "910", "the value of 'chip'"},
        {"[20,1,1]", "20", "the grid is 20, and must be a list"},
        {"]\n}", "", "manifest.json: "}}) {
    std::string changed = text;
    changed.replace(changed.find(from), from.size(), to);
    expect_reason([&] { detail::parse_manifest(changed); }, reason);
  }
}

}  // namespace
}  // namespace tilefold::ascend
