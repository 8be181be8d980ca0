#include "bench/report/present.hpp"

#include <nlohmann/json.hpp>

namespace tilefold::bench {
namespace {

using Json = nlohmann::ordered_json;

Json unless_zero(double value) { return value > 0 ? Json(value) : Json(); }

Json json_of(const Ceilings& ceilings) {
  return {{"int8", ceilings.int8},
          {"narrow", unless_zero(ceilings.narrow)},
          {"bfloat16", ceilings.bfloat16},
          {"bandwidth", ceilings.bandwidth}};
}

/// What our results and our rivals' have in common.
Json timed_json(const std::string& name, const Timing& timing, const Fault& fault) {
  return {{"name", name},
          {"seconds", timing.seconds},
          {"spread", timing.spread},
          {"samples", timing.samples},
          {"fault", fault ? Json(*fault) : Json()}};
}

/// The keys for targets and goals are empty, and stay for the scripts that read them.
Json json_of(const Result& result) {
  Json json = timed_json(result.name, result.timing, result.fault);
  json["operations"] = result.work.operations;
  json["bytes"] = result.work.bytes;
  json["ceilings"] = json_of(result.ceilings);
  json["bound"] = is_memory_bound(result.work, result.ceilings) ? "memory" : "compute";
  json["floor_seconds"] = floor_seconds(result.work, result.ceilings);
  json["floor_share"] = result.floor_share();
  json["target_floor_share"] = nullptr;
  json["narrow_floor_share"] = unless_zero(result.narrow_floor_share().value_or(0));
  json["figures"] = Json::object();
  for (const Figure& figure : result.figures) json["figures"][figure.name] = figure.value;
  json["rivals"] = Json::array();
  for (const Rival& rival : result.rivals) {
    Json entry = timed_json(rival.name, rival.timing, rival.fault);
    entry["time_over_ours"] = result.lead_over(rival);
    entry["target_time_over_ours"] = nullptr;
    entry["caveat"] = rival.caveat.empty() ? Json() : Json(rival.caveat);
    entry["peer_path"] = rival.is_peer ? Json(rival.path) : Json();
    json["rivals"].push_back(entry);
  }
  return json;
}

Json json_of(const std::vector<Result>& results) {
  Json list = Json::array();
  for (const Result& result : results) list.push_back(json_of(result));
  return list;
}

Json json_of(const Ladder& ladder) {
  Json rungs = Json::array();
  for (std::size_t rung = 0; rung < ladder.rungs.size(); ++rung) {
    const Gain gain = gain_of(ladder, rung);
    rungs.push_back({{"name", ladder.rungs[rung].name},
                     {"floor_share", gain.floor_share},
                     {"speedup", gain.speedup},
                     {"spread", gain.noise},
                     {"verdict", rung == 0 ? Json() : Json(gain.verdict())},
                     {"results", json_of(ladder.rungs[rung].results)}});
  }
  return {{"title", ladder.title}, {"rungs", rungs}};
}

double microseconds(std::chrono::steady_clock::duration duration) {
  return std::chrono::duration<double, std::micro>(duration).count();
}

Json name_event(const char* kind, int process, int thread, const std::string& name) {
  return {
      {"ph", "M"}, {"name", kind}, {"pid", process}, {"tid", thread}, {"args", {{"name", name}}}};
}

Json span_event(const TraceEvent& event, const Trace& trace, int process) {
  return {{"ph", "X"},
          {"name", event.phase},
          {"pid", process},
          {"tid", event.worker + 1},
          {"ts", microseconds(event.begin - trace.begin)},
          {"dur", microseconds(event.end - event.begin)},
          {"args",
           {{"group", event.group},
            {"first_row", event.first_row},
            {"rows", event.rows},
            {"first_column", event.first_column},
            {"columns", event.columns}}}};
}

}  // namespace

Json report_json(const Report& report) {
  Json tables = Json::array();
  for (const Table& table : report.tables) {
    tables.push_back({{"title", table.title}, {"goal", ""}, {"results", json_of(table.results)}});
  }
  Json ladders = Json::array();
  for (const Ladder& ladder : report.ladders) ladders.push_back(json_of(ladder));
  return {{"version", version()},      {"processor", report.processor},        {"isa", report.isa},
          {"threads", report.threads}, {"ceilings", json_of(report.ceilings)}, {"tables", tables},
          {"ladders", ladders}};
}

Json trace_json(std::span<const Trace> traces) {
  Json events = Json::array();
  int process = 0;
  for (const Trace& trace : traces) {
    events.push_back(name_event("process_name", ++process, 0, trace.name));
    for (int worker = 0; worker < trace.workers; ++worker) {
      events.push_back(name_event("thread_name", process, worker + 1, trace.worker_name(worker)));
    }
    for (const TraceEvent& event : trace.events)
      events.push_back(span_event(event, trace, process));
  }
  return {{"traceEvents", events}};
}

}  // namespace tilefold::bench
