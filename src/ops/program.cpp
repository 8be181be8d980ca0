// Each operator's own file has the method that adds it to a Program.
#include "tilefold/program.hpp"

#include "cpu/crew.hpp"
#include "support/fail.hpp"

namespace tilefold {

using namespace detail;

Crew::Crew(const Context& context) : state_(std::make_unique<CrewState>(context)) {}
Crew::~Crew() = default;

int Crew::workers() const { return int(state_->workers()); }
int Crew::nodes() const { return int(state_->nodes().count()); }

Program::Program(Crew& crew) : calls_(std::make_unique<CallList>(*crew.state_)) {}
Program::~Program() = default;
Program::Program(Program&& other) noexcept = default;
Program& Program::operator=(Program&& other) noexcept = default;

void Program::call(std::function<void(const Context&)> function) {
  if (!function) fail("Program: the function to call is empty");
  calls_->add({.with_operators = std::move(function), .uses = Uses::alone()});
}

void Program::call(std::function<void()> function, const Accesses& accesses) {
  if (!function) fail("Program: the function to call is empty");
  Uses uses;
  for (const auto bytes : accesses.reads) uses.read(bytes);
  for (const auto bytes : accesses.writes) uses.write(bytes);
  calls_->add({.function = std::move(function), .uses = std::move(uses)});
}

void Program::run() { calls_->run(); }

}  // namespace tilefold
