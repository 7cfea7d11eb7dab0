// What the command and the examples print for people: messages, sizes and tables.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace latentkv::cli {

/// One line on standard output.
void print_line(std::string_view text);

/// One line on standard error, for progress and warnings. Control characters are escaped.
void print_note(std::string_view text);

/// "656 B", "68.6 KiB", "1.25 GiB"
std::string format_bytes(double bytes);

/// `value` to `digits` significant digits, as printf's %g.
std::string format_number(double value, int digits);

/// The rows on standard output, each column as wide as its widest cell.
void print_table(const std::vector<std::vector<std::string>>& rows, std::string_view indent = "");

}  // namespace latentkv::cli
