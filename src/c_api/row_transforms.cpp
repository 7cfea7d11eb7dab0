// Norms and rotations: on rows, and fused with the cache write.
#include <algorithm>

#include "backend.hpp"
#include "boundary.hpp"
#include "enums.hpp"
#include "views.hpp"

using namespace latentkv;
using namespace latentkv::c_api;

namespace {

Result<RowNorm> to_norm(const latentkv_row_norm* caller) {
  RowNorm norm;
  if (caller == nullptr) return norm;
  LATENTKV_ASSIGN(const latentkv_row_norm given, read_struct("norm", caller));
  LATENTKV_ASSIGN(norm.kind, kNormTable.from_c("norm.kind", given.kind));
  LATENTKV_ASSIGN(norm.weight, to_view("norm.weight", given.weight));
  LATENTKV_ASSIGN(norm.bias, to_view("norm.bias", given.bias));
  norm.epsilon = given.epsilon;
  return norm;
}

Result<Rotation> to_rotation(const latentkv_rotation* caller, std::size_t tokens) {
  if (caller == nullptr) return Rotation();
  LATENTKV_ASSIGN(const latentkv_rotation given, read_struct("rotation", caller));
  Rotation rotation{.table_rows = given.table_rows,
                    .positions = optional_span(given.positions, tokens),
                    .width = given.width,
                    .first_column = given.first_column,
                    .deinterleave = given.deinterleave != 0};
  LATENTKV_TRY(check_reserved("rotation", given.reserved));
  LATENTKV_ASSIGN(rotation.layout, kRopeLayoutTable.from_c("rotation.layout", given.layout));
  LATENTKV_ASSIGN(rotation.cos_sin, to_view("rotation.cos_sin", given.cos_sin));
  return rotation;
}

Result<TransformArgs> to_transform(const latentkv_transform_args* caller) {
  LATENTKV_ASSIGN(const latentkv_transform_args given, read_struct("args", caller));
  LATENTKV_TRY(check_reserved("args", given.reserved));
  // A negative count is clamped here only for the spans; the back end reports it.
  const std::size_t tokens = std::max(given.tokens, 0);
  TransformArgs args{.tokens = given.tokens,
                     .heads = or_default(given.heads, 1),
                     .width = given.width,
                     .scale = or_default(given.scale, 1),
                     .token_scales = optional_span(given.token_scales, tokens),
                     .gate_per_head = given.gate_per_head != 0};
  LATENTKV_ASSIGN(args.input, to_view("input", given.input));
  LATENTKV_ASSIGN(args.output, to_view("output", given.output));
  LATENTKV_ASSIGN(args.norm, to_norm(given.norm));
  LATENTKV_ASSIGN(args.rotation, to_rotation(given.rotation, tokens));
  LATENTKV_ASSIGN(args.gate, to_view("gate", given.gate));
  return args;
}

Result<LatentRows> to_latents(const latentkv_latent_args& given) {
  LATENTKV_TRY(check_reserved("args", given.reserved));
  LatentRows rows{.scale = or_default(given.scale, 1)};
  LATENTKV_ASSIGN(rows.latent, to_view("latent", given.latent));
  LATENTKV_ASSIGN(rows.rope, to_view("rope", given.rope));
  LATENTKV_ASSIGN(rows.norm, to_norm(given.norm));
  LATENTKV_ASSIGN(rows.rotation, to_rotation(given.rotation, given.tokens));
  return rows;
}

}  // namespace

latentkv_status latentkv_transform_rows(const latentkv_backend* backend,
                                        const latentkv_transform_args* args, void* stream) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_TRY(check_not_null("backend", backend));
    LATENTKV_ASSIGN(const TransformArgs transform, to_transform(args));
    return backend->backend->transform_rows(transform, {stream});
  });
}

latentkv_status latentkv_write_latents(const latentkv_backend* backend,
                                       const latentkv_cache_view* cache,
                                       const latentkv_latent_args* args, void* stream) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_TRY(check_not_null("backend", backend));
    LATENTKV_ASSIGN(const CacheView view, to_cache("cache", cache));
    LATENTKV_ASSIGN(const latentkv_latent_args write, read_struct("args", args));
    LATENTKV_ASSIGN(const auto slots, to_span("slots", write.slots, write.tokens));
    LATENTKV_ASSIGN(const LatentRows rows, to_latents(write));
    return backend->backend->write_latents(view, slots, rows, {stream});
  });
}
