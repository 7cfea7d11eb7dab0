// Each of these adds one part of latentkv._native, which latentkv/_native.pyi declares.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

namespace latentkv::python {

void bind_attention(nanobind::module_& module);
void bind_config(nanobind::module_& module);
void bind_layer(nanobind::module_& module);
void bind_operations(nanobind::module_& module);
void bind_paged_cache(nanobind::module_& module);

}  // namespace latentkv::python
