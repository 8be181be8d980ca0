// A small SVG writer. A picture is a card with its own background, light or dark as the viewer
// prefers, so it reads on any page. Shapes name their colours by class, and all text is escaped.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace tilefold::bench {

struct Point {
  double x = 0;
  double y = 0;
};

/// Maps the values from `low` to `high` onto the pixels from `from` to `to`.
struct Axis {
  double low;
  double high;
  double from;
  double to;

  double operator()(double value) const {
    return from + (value - low) / (high - low) * (to - from);
  }
};

/// The place of `name` in `names`, to which it is added if it is new.
std::size_t index_in(std::vector<std::string>& names, const std::string& name);

enum class Align : std::uint8_t { start, middle, end };

/// Text for XML, with control characters and stray bytes made printable.
std::string escape_xml(std::string_view text);

class Svg {
 public:
  static constexpr double width = 880;
  static constexpr double margin = 24;
  static constexpr double right = width - margin;
  /// Where the title and the subtitle end.
  static constexpr double top = 68;

  Svg(std::string_view title, std::string_view subtitle);

  /// The class of the colour of series `index`. Other classes are "ink", "muted" and "faint".
  static std::string series(std::size_t index);

  /// `at.y` is the middle of the line of text.
  void text(Point at, std::string_view content, std::string_view classes = "ink",
            Align align = Align::start);
  /// Centred text on a patch of the background, so that no line runs through it.
  void label(Point at, std::string_view content, std::string_view classes);
  void box(Point corner, Point size, std::string_view colour);
  void dot(Point at, std::string_view colour, std::string_view tooltip);
  /// `style` is "grid", "axis", "roof" or "dashed".
  void line(Point from, Point to, std::string_view style);

  /// A swatch and a name for each series, in as many lines as they need. Returns the y below them.
  double legend(double y, std::span<const std::string> names);

  std::string finish(double height) const;

 private:
  std::string title_;
  std::string body_;
};

}  // namespace tilefold::bench
