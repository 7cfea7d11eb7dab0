#include "program/command_line.hpp"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cstdio>
#include <exception>
#include <locale>
#include <new>
#include <optional>
#include <sstream>
#include <string_view>
#include <type_traits>
#include <utility>

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>

#include "program/messages.hpp"
#include "program/output.hpp"

namespace latentkv::cli {
namespace {

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kWhitespace = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kWhitespace), text.size()));
  return text.substr(0, text.find_last_not_of(kWhitespace) + 1);
}

/// Returns nothing unless all of `text` is one decimal number.
template <class Number>
std::optional<Number> parse_number(std::string_view text) {
  Number number{};
  if constexpr (std::is_integral_v<Number>) {
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
    if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  } else {
    // libc++ before 20 has no from_chars for floating point.
    if (text.find_first_not_of("0123456789.eE+-") != std::string_view::npos) return std::nullopt;
    std::istringstream stream{std::string(text)};
    stream.imbue(std::locale::classic());
    if (!(stream >> number) || !stream.eof()) return std::nullopt;
  }
  return number;
}

/// Stores an option's text in its target, or says what was expected instead.
using Store = std::function<Status(const std::string&)>;

/// Numbers are parsed here because CLI11 reads "010" as octal and lets NaN through a range.
template <class Number>
Status store_number(std::string_view text, Number min, Number max, Number& target) {
  const std::optional<Number> value = parse_number<Number>(trimmed(text));
  if (!value || !(*value >= min && *value <= max)) {
    return invalid(std::is_integral_v<Number> ? "a whole number" : "a number", " from ", min,
                   " to ", max);
  }
  target = *value;
  return {};
}

Status store_bytes(std::string_view text, std::int64_t& target) {
  constexpr std::pair<std::string_view, double> kUnits[] = {
      {"", 1},       {"b", 1},        {"kb", 1e3},     {"mb", 1e6},     {"gb", 1e9},
      {"tb", 1e12},  {"kib", 0x1p10}, {"mib", 0x1p20}, {"gib", 0x1p30}, {"tib", 0x1p40},
      {"k", 0x1p10}, {"m", 0x1p20},   {"g", 0x1p30},   {"t", 0x1p40}};
  constexpr double kMaxBytes = 0x1p62;
  const std::size_t digits = std::min(text.find_first_not_of("0123456789."), text.size());
  const double count = parse_number<double>(text.substr(0, digits)).value_or(0);
  std::string unit(trimmed(text.substr(digits)));
  for (char& letter : unit) {
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  }
  for (const auto& [name, bytes] : kUnits) {
    if (unit != name || count * bytes < 1 || count * bytes > kMaxBytes) continue;
    target = static_cast<std::int64_t>(count * bytes);
    return {};
  }
  return invalid("a size such as 4096, 512MiB or 1.5GB");
}

std::string joined(const std::vector<std::string>& names, std::string_view separator) {
  std::string text;
  for (const std::string& name : names) {
    text += concat(text.empty() ? "" : separator, name);
  }
  return text;
}

std::vector<std::string> cache_format_names() {
  std::vector<std::string> names;
  names.reserve(kCacheFormats.size());
  for (const CacheFormat format : kCacheFormats) {
    names.emplace_back(to_string(format));
  }
  return names;
}

}  // namespace

struct Command::Parser {
  std::unique_ptr<CLI::App> program;  ///< Owns all the parsers. Null in a subcommand.
  CLI::App* app = nullptr;
  std::vector<std::unique_ptr<Command>> subcommands;
  std::function<Status()> action;

  CLI::Option* add(const std::string& name, const std::string& value_name, const std::string& help,
                   const Store& store) const {
    const auto store_each = [name, store](const CLI::results_t& texts) {
      for (const std::string& text : texts) {
        const Status stored = store(text);
        if (stored.ok()) continue;
        throw CLI::ValidationError(concat(name, " is '", text, "', expected ", stored.message()));
      }
      return true;
    };
    return app->add_option(name, CLI::callback_t(store_each), help)->type_name(value_name);
  }

  template <class Number>
  void add_number(const std::string& name, Number& target, Number min, Number max,
                  const std::string& help) const {
    const auto store = [&target, min, max](const std::string& text) {
      return store_number(text, min, max, target);
    };
    CLI::Option* option = add(name, std::is_integral_v<Number> ? "N" : "X", help, store);
    if (target >= min && target <= max) option->default_str(concat(target));
  }

  void add_choice(const std::string& name, const std::vector<std::string>& choices,
                  const std::string& initial, const std::string& help,
                  const std::function<void(std::size_t)>& choose) const {
    const auto store = [choices, choose](const std::string& text) -> Status {
      const auto choice = std::find(choices.begin(), choices.end(), text);
      if (choice == choices.end()) return invalid("one of ", joined(choices, ", "));
      choose(choice - choices.begin());
      return {};
    };
    add(name, "NAME", concat(help, " (", joined(choices, ", "), ")"), store)->default_str(initial);
  }

  /// The subcommand that the arguments named, else this command.
  const Parser& chosen() const {
    for (const auto& subcommand : subcommands) {
      if (subcommand->parser_->app->parsed()) return subcommand->parser_->chosen();
    }
    return *this;
  }

  /// The exit code if the program ends here, for --help, --version or bad usage.
  std::optional<int> parse(int argc, const char* const* argv) const {
    std::string problem;
    try {
      app->parse(argc, argv);
      if (chosen().action) return std::nullopt;
      std::vector<std::string> names;
      for (const auto& subcommand : chosen().subcommands) {
        names.push_back(subcommand->parser_->app->get_name());
      }
      problem = "expected a command: " + joined(names, ", ");
    } catch (const CLI::Success& request) {
      return app->exit(request);
    } catch (const CLI::ParseError& error) {
      problem = error.what();
    }
    print_note(concat(app->get_name(), ": ", problem, " (see --help)"));
    return kExitBadUsage;
  }

  Status run_action() const {
    try {
      LATENTKV_TRY(chosen().action());
    } catch (const std::bad_alloc&) {
      return {StatusCode::out_of_memory, "out of memory"};
    } catch (const std::exception& error) {
      return invalid(error.what());
    }
    if (std::fflush(stdout) == 0 && std::ferror(stdout) == 0) return {};
    return {StatusCode::io_error, "cannot write to standard output"};
  }
};

Command::Command(const std::string& name, const std::string& description)
    : parser_(std::make_unique<Parser>()) {
  parser_->program = std::make_unique<CLI::App>(description, name);
  parser_->app = parser_->program.get();
  parser_->app->require_subcommand(0, 1);
}

Command::Command(std::unique_ptr<Parser> parser) : parser_(std::move(parser)) {}

Command::~Command() = default;

Command& Command::add_subcommand(const std::string& name, const std::string& description) {
  auto parser = std::make_unique<Parser>();
  parser->app = parser_->app->add_subcommand(name, description);
  parser_->subcommands.push_back(std::unique_ptr<Command>(new Command(std::move(parser))));
  return *parser_->subcommands.back();
}

void Command::add_flag(const std::string& name, bool& target, const std::string& help) {
  parser_->app->add_flag(name, target, help);
}

void Command::add_int(const std::string& name, int& target, int min, int max,
                      const std::string& help) {
  parser_->add_number(name, target, min, max, help);
}

void Command::add_int(const std::string& name, std::int64_t& target, std::int64_t min,
                      std::int64_t max, const std::string& help) {
  parser_->add_number(name, target, min, max, help);
}

void Command::add_double(const std::string& name, double& target, double min, double max,
                         const std::string& help) {
  parser_->add_number(name, target, min, max, help);
}

void Command::add_bytes(const std::string& name, std::int64_t& target, const std::string& help) {
  parser_->add(name, "SIZE", help,
               [&target](const std::string& text) { return store_bytes(text, target); });
}

void Command::add_string(const std::string& name, std::string& target, const std::string& help) {
  const auto store = [&target](const std::string& text) {
    target = text;
    return Status();
  };
  parser_->add(name, "TEXT", help, store)->default_str(target);
}

void Command::add_choice(const std::string& name, std::string& target,
                         const std::vector<std::string>& choices, const std::string& help) {
  parser_->add_choice(name, choices, target, help,
                      [&target, choices](std::size_t index) { target = choices[index]; });
}

void Command::add_cache_format(const std::string& name, CacheFormat& target,
                               const std::string& help) {
  parser_->add_choice(name, cache_format_names(), std::string(to_string(target)), help,
                      [&target](std::size_t index) { target = kCacheFormats[index]; });
}

void Command::add_cache_format(const std::string& name, std::optional<CacheFormat>& target,
                               const std::string& help) {
  parser_->add_choice(name, cache_format_names(), "", help,
                      [&target](std::size_t index) { target = kCacheFormats[index]; });
}

void Command::add_int_list(const std::string& name, std::vector<int>& target, int min, int max,
                           const std::string& help) {
  parser_->add(name, "N,N,...", help, [&target, min, max](std::string_view text) -> Status {
    target.clear();
    for (std::size_t start = 0; start <= text.size();) {
      const std::string_view item = text.substr(start, text.find(',', start) - start);
      if (!store_number(item, min, max, target.emplace_back()).ok()) {
        return invalid("whole numbers from ", min, " to ", max, ", separated by commas");
      }
      start += item.size() + 1;
    }
    return {};
  });
}

void Command::add_overrides(std::vector<std::string>& target) {
  const auto store = [&target](const std::string& text) -> Status {
    const std::size_t equals = text.find('=');
    if (equals == 0 || equals == std::string::npos) return invalid("KEY=VALUE");
    target.push_back(text);
    return {};
  };
  parser_->add("--set", "KEY=VALUE", "Override a config key; may be repeated", store)->take_all();
}

void Command::add_version(const std::string& version) {
  parser_->app->set_version_flag("--version", version);
}

void Command::require(const std::string& name) {
  parser_->app->get_option(name)->required();
}

void Command::exclude(const std::string& name, const std::string& other) {
  parser_->app->get_option(name)->excludes(parser_->app->get_option(other));
}

void Command::need(const std::string& name, const std::string& other) {
  parser_->app->get_option(name)->needs(parser_->app->get_option(other));
}

bool Command::was_given(const std::string& name) const {
  return parser_->app->count(name) > 0;
}

void Command::set_action(std::function<Status()> action) {
  parser_->action = std::move(action);
}

int Command::run(int argc, const char* const* argv) {
  if (const std::optional<int> exit_code = parser_->parse(argc, argv)) return *exit_code;
  const Status status = parser_->run_action();
  if (status.ok()) return 0;
  std::fflush(stdout);  // So that the error comes last where both streams go to one place.
  print_note(concat(parser_->app->get_name(), ": ", status.message()));
  return kExitBadInput;
}

}  // namespace latentkv::cli
