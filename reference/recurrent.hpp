// One token of each recurrent layer in float64, with the error bounds of docs/recurrent.md. Each
// function describes the first element of `out` or of the new state that is outside its bound, or
// returns "". The sequence has one token, and separate states before and after it.
#pragma once

#include <string>

#include "tilefold/recurrent.hpp"

namespace tilefold::reference {

std::string check_token(const DeltaSequence& sequence, const DeltaOptions& options);
std::string check_token(const ScanSequence& sequence, const ScanOptions& options);
std::string check_token(const ConvolutionSequence& sequence, const ConvolutionOptions& options);

std::string check_gated_rms_norm(const View& x, const View& gains, const View& gate, double epsilon,
                                 const View& out);

}  // namespace tilefold::reference
