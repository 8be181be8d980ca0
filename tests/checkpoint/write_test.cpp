// Whatever interrupts a write, the destination is the old one or the new one.
#include <sys/resource.h>
#include <fstream>

#include <csignal>

#include "tests/checkpoint/files.hpp"

namespace tilefold::test {
namespace {

using WriteDeathTest = Files;
using Write = Files;

/// Makes writes fail beyond a size, as on a full disk.
class FileSizeLimit {
 public:
  explicit FileSizeLimit(rlim_t bytes) : handler_(std::signal(SIGXFSZ, SIG_IGN)) {
    getrlimit(RLIMIT_FSIZE, &before_);
    const rlimit limit = {bytes, before_.rlim_max};
    setrlimit(RLIMIT_FSIZE, &limit);
  }
  FileSizeLimit(const FileSizeLimit&) = delete;
  FileSizeLimit& operator=(const FileSizeLimit&) = delete;
  ~FileSizeLimit() {
    setrlimit(RLIMIT_FSIZE, &before_);
    std::signal(SIGXFSZ, handler_);
  }

 private:
  void (*handler_)(int);
  rlimit before_ = {};
};

TEST_F(Write, AFullDiskLeavesTheOldFileAndNothingElse) {
  const auto model = write_model();
  const auto old = write("old.safetensors", "old");
  for (const rlim_t room : {0, 100, 30'000}) {
    for (const auto& output : {old, folder / "new"}) {
      const auto fill_disk = [&] {
        const FileSizeLimit limit(room);
        quantize_checkpoint(model, output);
      };
      EXPECT_TRUE(refuses(fill_disk, "cannot write"));
    }
  }
  EXPECT_EQ(read(old), "old");
  EXPECT_EQ(listing(), "model old.safetensors");
}

TEST_F(WriteDeathTest, AKillLeavesTheOldFileAndTheNextRunSucceeds) {
  const auto model = write_model();
  const auto old = write("old.safetensors", "old");
  const auto kill_halfway = [](std::int64_t done, std::int64_t total) {
    if (done > total / 2) std::raise(SIGKILL);
  };
  for (const auto& output : {old, folder / "new"}) {
    EXPECT_EXIT(quantize_checkpoint(model, output, {.progress = kill_halfway}, {.threads = 1}),
                ::testing::KilledBySignal(SIGKILL), "");
  }
  EXPECT_EQ(read(old), "old");
  EXPECT_FALSE(std::filesystem::exists(folder / "new"));
  quantize_checkpoint(model, folder / "new");
  EXPECT_EQ(Checkpoint(folder / "new").describe(0).down_format, Format::int8);
}

TEST_F(Write, NeitherTheInputNorAFullFolderIsReplaced) {
  const auto model = write_model();
  const std::string before = read(model / "model.safetensors");
  std::filesystem::create_symlink(model / "model.safetensors", folder / "link.safetensors");
  for (const auto& output : {model / "model.safetensors", folder / "link.safetensors"}) {
    EXPECT_TRUE(refuses([&] { quantize_checkpoint(model, output); }, "would replace"));
  }
  EXPECT_TRUE(refuses([&] { quantize_checkpoint(model, model); }, "not an empty folder"));
  EXPECT_EQ(read(model / "model.safetensors"), before);
}

TEST_F(Write, ALinkIsReplacedAndItsTargetKept) {
  const auto blob = write("blob", "shared");
  std::filesystem::create_symlink(blob, folder / "link.safetensors");
  quantize_checkpoint(write_model(), folder / "link.safetensors");
  EXPECT_EQ(read(blob), "shared");
  EXPECT_EQ(Checkpoint(folder / "link.safetensors").layers().size(), 1);
}

TEST_F(Write, PartialFilesAndFoldersCanBeRemovedAtAnyMoment) {
  write("whole", "kept");
  const detail::AtomicFile file(folder / "file");
  const detail::AtomicFolder tree(folder / "tree");
  for (int i = 0; i < 200; ++i) std::ofstream(tree.path() / std::to_string(i)) << i;
  detail::remove_partial_files();
  EXPECT_EQ(listing(), "whole");
}

}  // namespace
}  // namespace tilefold::test
