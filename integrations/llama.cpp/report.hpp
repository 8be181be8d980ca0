// The one line that tells the user what the plug-in does for their model.
#pragma once

#include "plan.hpp"

namespace tilefold::ggml {

void set_reporting(bool on);

/// Describes the whole graph that this is a part of, unless the last line said the same. Returns
/// false if the graph shows too little, so that a later one should be tried.
bool report(const ggml_cgraph& part, const std::vector<Piece>& pieces);

}  // namespace tilefold::ggml
