// Keeps account of all that a checkpoint declares about its quantization. Two schemes may have the
// same tensors, so a declaration that was passed over would be a wrong result.
//
//   config.json ---------.
//   side files ----------+--> one Statement for each key --> the Tool's reader --> Config
//   safetensors metadata-'
//
// Each key is used, known to be harmless, or named in a refusal, and so are two keys that disagree.
// A refusal stops weights from being read, but not the checkpoint from being opened and listed.
#pragma once

#include <list>

#include "checkpoint/config.hpp"
#include "checkpoint/json.hpp"
#include "checkpoint/safetensors.hpp"

namespace tilefold::detail {

/// In all of these, `file` is the name by which messages call the file.
class Declarations {
 public:
  void add_config(std::string_view text, const std::string& file);
  void add_side_file(std::string_view text, const std::string& file);
  void add_metadata(const Safetensors& contents, const std::string& file);
  void add_metadata(const GgufMetadata& metadata, std::string_view architecture,
                    const std::string& file);

  /// Fills in the quantization of `config`, or its refusal. A key of the metadata that its supplied
  /// settings set to null is taken to be harmless.
  void settle(Config& config) const;

 private:
  struct Declaration {
    const Json* object;
    std::string place;
    /// The tool, if neither this nor any other declaration names one.
    std::string_view usual_tool = {};
    /// Whether it holds only a few of its tool's keys, so that an absent one says nothing.
    bool partial = false;
  };

  struct Stranger {
    std::string key;
    std::string place;
    bool in_metadata = true;
    /// Whether it matters only in a checkpoint that declares a quantization.
    bool beside_codes_only = false;
  };

  void add(const Declaration& declaration);
  void read_all(Config& config) const;

  std::list<JsonDocument> documents_;
  std::vector<Declaration> declarations_;
  /// The unknown keys outside the declarations.
  std::vector<Stranger> strangers_;
  /// A file that means rotated inputs, whatever it holds.
  std::string rotations_;
};

}  // namespace tilefold::detail
