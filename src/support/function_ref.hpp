#pragma once

#include <utility>

namespace tilefold::detail {

template <typename Signature>
class FunctionRef;

/// A callable parameter that, unlike std::function, never allocates. It does not own its target.
template <typename Result, typename... Arguments>
class FunctionRef<Result(Arguments...)> {
 public:
  template <typename Callable>
  FunctionRef(const Callable& callable)
      : target_(&callable), call_([](const void* target, Arguments... arguments) -> Result {
          return (*static_cast<const Callable*>(target))(std::forward<Arguments>(arguments)...);
        }) {}

  Result operator()(Arguments... arguments) const {
    return call_(target_, std::forward<Arguments>(arguments)...);
  }

 private:
  const void* target_;
  Result (*call_)(const void*, Arguments...);
};

}  // namespace tilefold::detail
