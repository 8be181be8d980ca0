// A kernel's folder, taken through Huawei's compiler and on to code that this processor can call.
#pragma once

#include <memory>

#include "ascend/host/retarget.hpp"
#include "ascend/host/tools.hpp"

namespace tilefold::ascend::detail {

Manifest read_manifest(const std::filesystem::path& folder);

struct Lowered {
  /// The last IR of the compiler's open part.
  std::string text;
  /// What the compiler changed to make the kernel fit, such as giving up double buffers.
  std::vector<std::string> notes;
};

/// Throws Error with the compiler's message for any failure but the lack of its closed last stage.
Lowered lower(const std::filesystem::path& folder, const Manifest& manifest);

/// A kernel that is loaded. One for the 910B or the A3 is linked with the vendor's device library.
/// One for the 950 calls library.cpp instead, since no open LLVM reads that library's bitcode.
class HostKernel {
 public:
  using Entry = void (*)();

  HostKernel(const Manifest& manifest, const Lowered& lowered);

  /// Whether it runs with the vendor's library.
  bool is_linked() const { return !manifest_.target.starts_with("Ascend950"); }
  const Manifest& manifest() const { return manifest_; }
  /// Null if no core of that kind takes part.
  Entry entry(CoreKind kind) const { return entries_.at(static_cast<std::size_t>(kind)); }
  /// What the compiler itself needs, for all the blocks.
  Index workspace_bytes() const { return workspace_bytes_; }
  void set_hook(Hook hook) const { *hook_ = hook; }

 private:
  Manifest manifest_;
  std::shared_ptr<void> library_;
  std::array<Entry, 2> entries_ = {};
  Hook* hook_ = nullptr;
  Index workspace_bytes_ = 0;
};

}  // namespace tilefold::ascend::detail
