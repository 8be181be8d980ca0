#include "bench/report/svg.hpp"

#include <algorithm>

#include "bench/words.hpp"
#include "checkpoint/text.hpp"

namespace tilefold::bench {
namespace {

constexpr std::size_t series_colours = 10;

constexpr std::string_view style_sheet = R"(<style>
text{font-family:-apple-system,"Segoe UI",Inter,Helvetica,Arial,sans-serif;font-size:13px}
.title{font-size:18px;font-weight:600}.strong{font-weight:600}.small{font-size:11px}
.card{fill:#fff;stroke:#d0d7de}.ink{fill:#1f2328}.muted{fill:#636c76}.faint{fill:#b6c2cf}
.paper{fill:#fff}.axis{stroke:#8b949e}
.grid{stroke:#e6eaef}.roof{stroke:#1f2328;stroke-width:2}.dashed{stroke:#636c76;stroke-dasharray:5 4}
.s0{fill:#1f77d0}.s1{fill:#e8912d}.s2{fill:#2da37a}.s3{fill:#8b949e}.s4{fill:#b368c9}
.s5{fill:#d9534f}.s6{fill:#56b4e9}.s7{fill:#8c6239}.s8{fill:#f08cc0}.s9{fill:#b5c22e}
@media(prefers-color-scheme:dark){
.card{fill:#0d1117;stroke:#30363d}.ink{fill:#e6edf3}.muted{fill:#9198a1}.faint{fill:#484f58}
.paper{fill:#0d1117}
.grid{stroke:#262c36}.roof{stroke:#e6edf3}.dashed{stroke:#9198a1}.s0{fill:#4493f8}}
</style>
)";

std::string attribute(std::string_view name, std::string_view value) {
  return " " + std::string(name) + "=\"" + std::string(value) + "\"";
}

std::string attribute(std::string_view name, double value) {
  return attribute(name, fixed(value, 1));
}

}  // namespace

std::size_t index_in(std::vector<std::string>& names, const std::string& name) {
  const auto index = static_cast<std::size_t>(std::ranges::find(names, name) - names.begin());
  if (index == names.size()) names.push_back(name);
  return index;
}

std::string escape_xml(std::string_view text) {
  std::string escaped;
  for (const char c : detail::printable(text)) {
    const bool special = std::string_view("&<>\"'").find(c) != std::string_view::npos;
    escaped += special ? "&#" + std::to_string(c) + ";" : std::string(1, c);
  }
  return escaped;
}

Svg::Svg(std::string_view title, std::string_view subtitle) : title_(escape_xml(title)) {
  text({margin, 28}, title, "ink title");
  text({margin, 51}, subtitle, "muted");
}

std::string Svg::series(std::size_t index) { return "s" + std::to_string(index % series_colours); }

void Svg::text(Point at, std::string_view content, std::string_view classes, Align align) {
  constexpr std::string_view anchors[] = {"start", "middle", "end"};
  body_ += "<text" + attribute("x", at.x) + attribute("y", at.y + 4.5) +
           attribute("class", classes) +
           attribute("text-anchor", anchors[static_cast<std::size_t>(align)]) + ">" +
           escape_xml(content) + "</text>\n";
}

void Svg::label(Point at, std::string_view content, std::string_view classes) {
  const double length = 2 + 6.0 * static_cast<double>(content.size());
  box({at.x - length / 2, at.y - 6}, {length, 13}, "paper");
  text(at, content, classes, Align::middle);
}

void Svg::box(Point corner, Point size, std::string_view colour) {
  body_ += "<rect" + attribute("x", corner.x) + attribute("y", corner.y) +
           attribute("width", size.x) + attribute("height", size.y) + attribute("class", colour) +
           "/>\n";
}

void Svg::dot(Point at, std::string_view colour, std::string_view tooltip) {
  body_ += "<circle" + attribute("cx", at.x) + attribute("cy", at.y) + attribute("r", 4) +
           attribute("class", colour) + attribute("opacity", 0.8) + "><title>" +
           escape_xml(tooltip) + "</title></circle>\n";
}

void Svg::line(Point from, Point to, std::string_view style) {
  body_ += "<line" + attribute("x1", from.x) + attribute("y1", from.y) + attribute("x2", to.x) +
           attribute("y2", to.y) + attribute("class", style) + "/>\n";
}

double Svg::legend(double y, std::span<const std::string> names) {
  constexpr double line_height = 20;
  double x = margin;
  for (std::size_t i = 0; i < names.size(); ++i) {
    const double length = 40 + 7.0 * static_cast<double>(names[i].size());
    if (x > margin && x + length > width) {
      x = margin;
      y += line_height;
    }
    box({x, y + 4}, {12, 12}, series(i));
    text({x + 18, y + 10}, names[i]);
    x += length;
  }
  return y + line_height;
}

std::string Svg::finish(double height) const {
  return "<svg" + attribute("xmlns", "http://www.w3.org/2000/svg") + attribute("width", width) +
         attribute("height", height) +
         attribute("viewBox", "0 0 " + fixed(width, 0) + " " + fixed(height, 1)) +
         attribute("role", "img") + ">\n<title>" + title_ + "</title>\n" +
         std::string(style_sheet) + R"(<rect x="0.5" y="0.5" rx="8" class="card")" +
         attribute("width", width - 1) + attribute("height", height - 1) + "/>\n" + body_ +
         "</svg>\n";
}

}  // namespace tilefold::bench
