// The activations, through libm in float64, with the tolerance that docs/numerics.md grants.
#pragma once

#include "reference/expected.hpp"
#include "tilefold/epilogue.hpp"

namespace tilefold::reference {

/// `up` is read only by a gated activation, for which `x` is the gate.
Estimate activate(const Activation& activation, const Estimate& x, const Estimate& up = {});

}  // namespace tilefold::reference
