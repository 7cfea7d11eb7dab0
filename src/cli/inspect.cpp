// latentkv inspect: what a config means for attention, and where each value comes from.
#include <limits>
#include <memory>

#include "commands.hpp"
#include "inspect_json.hpp"
#include "inspect_report.hpp"
#include "inspect_text.hpp"

namespace latentkv::cli {
namespace {

Status inspect(const InspectOptions& options) {
  LATENTKV_ASSIGN(const InspectReport report, make_report(options));
  for (const std::string& warning : report.config.warnings) {
    print_note("warning: " + warning);
  }
  if (options.json) {
    print_json(report_json(report, options));
  } else {
    print_report(report, options);
  }
  if (!report.tensors || report.tensors->problems.empty()) return {};
  const std::string& implied = report.tensors->implied;
  return invalid(report.tensors->problems.front(), implied.empty() ? "" : "; the tensors imply ",
                 implied);
}

}  // namespace

void add_inspect_command(Command& program) {
  const auto options = std::make_shared<InspectOptions>();
  Command& command = program.add_subcommand(
      "inspect", "Explain a model's attention: sizes, scales, their origins, and cache memory");
  command.add_string("PATH", options->path,
                     "A config.json, params.json or GGUF file, or a checkpoint folder, whose "
                     "attention tensors are then checked too");
  command.require("PATH");
  command.add_flag("--json", options->json, "Print one JSON object");
  command.add_int("--tp", options->ranks, 1, kMaxHeads, "Also show one of N tensor-parallel ranks");
  command.add_cache_format("--cache", options->format, "Cache format");
  command.add_int("--context", options->context, 1, std::numeric_limits<std::int64_t>::max(),
                  "Also show the cache of a sequence of N tokens");
  command.add_bytes("--memory", options->memory_bytes,
                    "Also show how many tokens fit in this much cache, such as 24GiB");
  command.add_overrides(options->overrides);
  command.set_action([options] { return inspect(*options); });
}

}  // namespace latentkv::cli
