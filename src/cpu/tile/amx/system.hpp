// Linux lets a process use AMX only after it has asked.
#pragma once

namespace tilefold::detail {

/// Whether the processor has AMX-INT8, and the system has switched it on. This changes nothing.
bool has_amx();

/// Asks once. A grant lasts for the process and its forks: signal frames grow by 8 KiB, and
/// `sigaltstack` rejects a stack too small for them. Linux refuses if a thread already has one.
bool is_amx_permitted();

}  // namespace tilefold::detail
