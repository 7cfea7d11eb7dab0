/* The binary interface as released, on 64-bit targets. This file stops compiling if latentkv.h
 * moves or resizes a field, or renumbers a constant. Add lines to it, and never change one. */
#include <latentkv/latentkv.h>

/* C99 has no static assertion, but it refuses an array of negative size. */
#define HOLDS(name, condition) \
  typedef char name##_is_frozen[sizeof(void*) != 8 || (condition) ? 1 : -1]
#define SIZE(type, bytes) HOLDS(type##_size, sizeof(latentkv_##type) == (bytes))
#define FIELD(type, field, offset, bytes)                               \
  HOLDS(type##_##field, offsetof(latentkv_##type, field) == (offset) && \
                            sizeof(((latentkv_##type*)0)->field) == (bytes))
#define VALUE(constant, value) HOLDS(constant##_value, (constant) == (value))

/* NOLINTBEGIN(bugprone-sizeof-expression): some of the fields are pointers to structs. */
SIZE(input_view, 32);
FIELD(input_view, data, 0, 8);
FIELD(input_view, token_stride, 8, 8);
FIELD(input_view, head_stride, 16, 8);
FIELD(input_view, dtype, 24, 4);

SIZE(output_view, 32);
FIELD(output_view, data, 0, 8);
FIELD(output_view, token_stride, 8, 8);
FIELD(output_view, head_stride, 16, 8);
FIELD(output_view, dtype, 24, 4);

FIELD(shape, kind, 8, 4);
FIELD(shape, num_heads, 12, 4);
FIELD(shape, num_kv_heads, 16, 4);
FIELD(shape, key_dim, 20, 4);
FIELD(shape, rope_dim, 24, 4);
FIELD(shape, value_dim, 28, 4);
FIELD(shape, softmax_scale, 32, 8);

FIELD(row_sizes, key_bytes, 8, 8);
FIELD(row_sizes, rope_bytes, 16, 8);
FIELD(row_sizes, value_bytes, 24, 8);
FIELD(row_sizes, row_bytes, 32, 8);
FIELD(row_sizes, scale_bytes, 40, 8);

SIZE(cache_plane, 32);
FIELD(cache_plane, data, 0, 8);
FIELD(cache_plane, page_stride, 8, 8);
FIELD(cache_plane, token_stride, 16, 8);
FIELD(cache_plane, head_stride, 24, 8);

FIELD(cache_view, format, 8, 4);
FIELD(cache_view, num_kv_heads, 12, 4);
FIELD(cache_view, key_dim, 16, 4);
FIELD(cache_view, rope_dim, 20, 4);
FIELD(cache_view, stored_value_dim, 24, 4);
FIELD(cache_view, page_size, 28, 4);
FIELD(cache_view, num_pages, 32, 8);
FIELD(cache_view, key, 40, 32);
FIELD(cache_view, rope, 72, 32);
FIELD(cache_view, value, 104, 32);
FIELD(cache_view, fp8_scale, 136, 4);
FIELD(cache_view, fp8_value_scale, 140, 4);
FIELD(cache_view, scales, 144, 32);

FIELD(rope_fields, layout, 8, 4);
FIELD(rope_fields, scaling, 12, 4);
FIELD(rope_fields, theta, 16, 8);
FIELD(rope_fields, factor, 24, 8);
FIELD(rope_fields, original_max_position_embeddings, 32, 4);
FIELD(rope_fields, untruncated, 36, 4);
FIELD(rope_fields, beta_fast, 40, 8);
FIELD(rope_fields, beta_slow, 48, 8);
FIELD(rope_fields, mscale, 56, 8);
FIELD(rope_fields, mscale_all_dim, 64, 8);
FIELD(rope_fields, short_factor, 72, 8);
FIELD(rope_fields, long_factor, 80, 8);
FIELD(rope_fields, num_factors, 88, 8);
FIELD(rope_fields, low_freq_factor, 96, 8);
FIELD(rope_fields, high_freq_factor, 104, 8);
FIELD(rope_fields, attention_factor, 112, 8);
FIELD(rope_fields, attn_factor, 120, 8);
FIELD(rope_fields, llama_4_scaling_beta, 128, 8);

FIELD(config_fields, num_layers, 8, 4);
FIELD(config_fields, hidden_size, 12, 4);
FIELD(config_fields, num_heads, 16, 4);
FIELD(config_fields, q_lora_rank, 20, 4);
FIELD(config_fields, kv_lora_rank, 24, 4);
FIELD(config_fields, qk_nope_head_dim, 28, 4);
FIELD(config_fields, qk_rope_head_dim, 32, 4);
FIELD(config_fields, v_head_dim, 36, 4);
FIELD(config_fields, num_key_value_heads, 40, 4);
FIELD(config_fields, head_dim, 44, 4);
FIELD(config_fields, rotary_dim, 48, 4);
FIELD(config_fields, sliding_window, 52, 4);
FIELD(config_fields, softmax_scale, 56, 8);
FIELD(config_fields, rope, 64, 8);

FIELD(config_info, num_layers, 8, 4);
FIELD(config_info, num_attentions, 12, 4);
FIELD(config_info, hidden_size, 16, 4);
FIELD(config_info, head_size, 20, 4);
FIELD(config_info, warnings, 24, 8);

FIELD(attention_info, kind, 8, 4);
FIELD(attention_info, num_heads, 12, 4);
FIELD(attention_info, num_kv_heads, 16, 4);
FIELD(attention_info, head_size, 20, 4);
FIELD(attention_info, qk_head_dim, 24, 4);
FIELD(attention_info, v_head_dim, 28, 4);
FIELD(attention_info, q_lora_rank, 32, 4);
FIELD(attention_info, kv_lora_rank, 36, 4);
FIELD(attention_info, qk_nope_head_dim, 40, 4);
FIELD(attention_info, rope_dim, 44, 4);
FIELD(attention_info, rope_layout, 48, 4);
FIELD(attention_info, sliding_window, 52, 4);
FIELD(attention_info, index_top_k, 56, 4);
FIELD(attention_info, has_sinks, 60, 4);
FIELD(attention_info, softmax_scale, 64, 8);
FIELD(attention_info, latent_norm_eps, 72, 8);
FIELD(attention_info, query_scale, 80, 8);
FIELD(attention_info, latent_scale, 88, 8);
FIELD(attention_info, undescribed, 96, 8);

FIELD(cpu_options, threads, 8, 4);
FIELD(cpu_options, executor, 16, 8);
FIELD(cpu_options, pool, 24, 8);
FIELD(cpu_options, instruction_set, 32, 8);

FIELD(cuda_options, device, 8, 4);
FIELD(cuda_options, instruction_set, 16, 8);

FIELD(backend_info, name, 8, 8);
FIELD(backend_info, threads, 16, 4);
FIELD(backend_info, is_device, 20, 4);

FIELD(write_args, tokens, 8, 8);
FIELD(write_args, slots, 16, 8);
FIELD(write_args, key, 24, 32);
FIELD(write_args, rope, 56, 32);
FIELD(write_args, value, 88, 32);

FIELD(gather_args, tokens, 8, 8);
FIELD(gather_args, slots, 16, 8);
FIELD(gather_args, key, 24, 32);
FIELD(gather_args, rope, 56, 32);
FIELD(gather_args, value, 88, 32);

FIELD(row_norm, kind, 8, 4);
FIELD(row_norm, epsilon, 12, 4);
FIELD(row_norm, weight, 16, 32);
FIELD(row_norm, bias, 48, 32);

FIELD(rotation, layout, 8, 4);
FIELD(rotation, width, 12, 4);
FIELD(rotation, first_column, 16, 4);
FIELD(rotation, table_rows, 20, 4);
FIELD(rotation, cos_sin, 24, 32);
FIELD(rotation, positions, 56, 8);

FIELD(transform_args, input, 8, 32);
FIELD(transform_args, output, 40, 32);
FIELD(transform_args, tokens, 72, 4);
FIELD(transform_args, heads, 76, 4);
FIELD(transform_args, width, 80, 4);
FIELD(transform_args, scale, 84, 4);
FIELD(transform_args, norm, 88, 8);
FIELD(transform_args, rotation, 96, 8);
FIELD(transform_args, token_scales, 104, 8);
FIELD(transform_args, gate, 112, 32);
FIELD(transform_args, gate_per_head, 144, 4);

FIELD(latent_args, tokens, 8, 8);
FIELD(latent_args, slots, 16, 8);
FIELD(latent_args, latent, 24, 32);
FIELD(latent_args, rope, 56, 32);
FIELD(latent_args, norm, 88, 8);
FIELD(latent_args, rotation, 96, 8);
FIELD(latent_args, scale, 104, 4);

FIELD(plan_options, cache_format, 8, 4);
FIELD(plan_options, mask, 12, 4);
FIELD(plan_options, precision, 16, 4);
FIELD(plan_options, batch_invariant, 20, 4);
FIELD(plan_options, max_sequences, 24, 4);
FIELD(plan_options, max_query_tokens, 28, 4);
FIELD(plan_options, max_kv_length, 32, 4);
FIELD(plan_options, max_workers, 36, 4);
FIELD(plan_options, extra_cache_format, 40, 4);
FIELD(plan_options, reserved, 44, 4);

FIELD(plan_info, kernel_name, 8, 8);
FIELD(plan_info, workspace_bytes, 16, 8);
FIELD(plan_info, num_phases, 24, 4);
FIELD(plan_info, max_workers, 28, 4);

FIELD(batch, num_sequences, 8, 4);
FIELD(batch, num_tokens, 12, 4);
FIELD(batch, query_offsets, 16, 8);
FIELD(batch, kv_lengths, 24, 8);
FIELD(batch, paging, 32, 4);
FIELD(batch, row_stride, 36, 4);
FIELD(batch, pages, 40, 8);
FIELD(batch, num_page_entries, 48, 8);
FIELD(batch, page_offsets, 56, 8);
FIELD(batch, first_slots, 64, 8);
FIELD(batch, max_total_kv_length, 72, 8);

SIZE(key_range, 8);
FIELD(key_range, begin, 0, 4);
FIELD(key_range, end, 4, 4);

FIELD(attention_args, batch, 8, 8);
FIELD(attention_args, query, 16, 32);
FIELD(attention_args, query_rope, 48, 32);
FIELD(attention_args, output, 80, 32);
FIELD(attention_args, lse, 112, 32);
FIELD(attention_args, sinks, 144, 8);
FIELD(attention_args, ranges, 152, 8);
FIELD(attention_args, tree, 160, 8);
FIELD(attention_args, sparse_slots, 168, 8);
FIELD(attention_args, sparse_width, 176, 4);
FIELD(attention_args, reuse_schedule, 180, 4);
FIELD(attention_args, sparse_lengths, 184, 8);
FIELD(attention_args, extra_cache, 192, 8);
FIELD(attention_args, extra_slots, 200, 8);
FIELD(attention_args, extra_lengths, 208, 8);
FIELD(attention_args, extra_width, 216, 4);
FIELD(attention_args, reserved, 220, 4);

SIZE(attention_state, 64);
FIELD(attention_state, output, 0, 32);
FIELD(attention_state, lse, 32, 32);

FIELD(merge_args, states, 8, 8);
FIELD(merge_args, num_states, 16, 4);
FIELD(merge_args, tokens, 20, 4);
FIELD(merge_args, heads, 24, 4);
FIELD(merge_args, width, 28, 4);
FIELD(merge_args, output, 32, 32);
FIELD(merge_args, lse, 64, 32);
FIELD(merge_args, sinks, 96, 8);

FIELD(weight_view, data, 8, 8);
FIELD(weight_view, row_stride, 16, 8);
FIELD(weight_view, dtype, 24, 4);
FIELD(weight_view, rows, 28, 4);
FIELD(weight_view, cols, 32, 4);
FIELD(weight_view, first_row, 36, 4);
FIELD(weight_view, first_col, 40, 4);
FIELD(weight_view, block_rows, 44, 4);
FIELD(weight_view, block_cols, 48, 4);
FIELD(weight_view, scale_row_stride, 52, 4);
FIELD(weight_view, scales, 56, 8);

FIELD(product_args, weights, 8, 8);
FIELD(product_args, input, 16, 32);
FIELD(product_args, output, 48, 32);
FIELD(product_args, bias, 80, 8);
FIELD(product_args, tokens, 88, 4);
FIELD(product_args, heads, 92, 4);
FIELD(product_args, head_row_step, 96, 4);
FIELD(product_args, transposed, 100, 4);
FIELD(product_args, batch_invariant, 104, 4);

FIELD(page_table_info, page_size, 8, 4);
FIELD(page_table_info, num_pages, 12, 4);
FIELD(page_table_info, free_pages, 16, 4);
FIELD(page_table_info, shared_pages, 20, 4);
FIELD(page_table_info, peak_pages, 24, 4);
FIELD(page_table_info, num_sequences, 28, 4);
FIELD(page_table_info, num_tokens, 32, 8);

FIELD(slot_changes, num_copies, 8, 8);
FIELD(slot_changes, copy_from, 16, 8);
FIELD(slot_changes, copy_to, 24, 8);
FIELD(slot_changes, num_slots, 32, 8);
FIELD(slot_changes, slots, 40, 8);

FIELD(rotation, deinterleave, 64, 4);
FIELD(attention_args, drafts, 224, 8);

FIELD(layer_options, plan, 8, 8);
FIELD(layer_options, form, 16, 4);
FIELD(layer_options, chunk_keys, 20, 4);
FIELD(layer_options, activation_type, 24, 4);

FIELD(layer_info, kernel_name, 8, 8);
FIELD(layer_info, workspace_bytes, 16, 8);
FIELD(layer_info, selection_width, 24, 4);

FIELD(weight_options, prefix, 8, 8);
FIELD(weight_options, rank, 16, 4);
FIELD(weight_options, ranks, 20, 4);
FIELD(weight_options, allow_unused_tensors, 24, 4);

FIELD(layer_args, cache, 8, 8);
FIELD(layer_args, batch, 16, 8);
FIELD(layer_args, positions, 24, 8);
FIELD(layer_args, slots, 32, 8);
FIELD(layer_args, input, 40, 32);
FIELD(layer_args, output, 72, 32);
FIELD(layer_args, drafts, 104, 8);
FIELD(layer_args, prompt_lengths, 112, 8);
FIELD(layer_args, index_cache, 120, 8);
FIELD(layer_args, selection, 128, 8);
FIELD(layer_args, entries, 136, 8);
FIELD(layer_args, entry_table, 144, 8);
FIELD(layer_args, state, 152, 8);
FIELD(layer_args, state_table, 160, 8);
FIELD(layer_args, ranges, 168, 8);
FIELD(layer_args, tree, 176, 8);
FIELD(layer_args, sparse_slots, 184, 8);
FIELD(layer_args, sparse_width, 192, 4);
FIELD(layer_args, open_step, 200, 8);
FIELD(layer_args, step, 208, 8);
FIELD(layer_args, schedule, 216, 8);

FIELD(cache_options, budget_bytes, 8, 8);
FIELD(cache_options, max_tokens, 16, 8);
FIELD(cache_options, cache_format, 24, 4);
FIELD(cache_options, entry_format, 28, 4);
FIELD(cache_options, index_format, 32, 4);
FIELD(cache_options, page_size, 36, 4);
FIELD(cache_options, fp8_scale, 40, 4);
FIELD(cache_options, trim_windows, 44, 4);
FIELD(cache_options, max_sequences, 48, 4);
FIELD(cache_options, max_step_tokens, 52, 4);
FIELD(cache_options, max_rollback, 56, 4);
FIELD(cache_options, deinterleaved, 60, 4);

FIELD(paged_cache_info, tokens_per_page, 8, 4);
FIELD(paged_cache_info, num_pages, 12, 4);
FIELD(paged_cache_info, available_pages, 16, 4);
FIELD(paged_cache_info, cached_pages, 20, 4);
FIELD(paged_cache_info, shared_pages, 24, 4);
FIELD(paged_cache_info, num_sequences, 28, 4);
FIELD(paged_cache_info, num_tokens, 32, 8);
FIELD(paged_cache_info, capacity_bytes, 40, 8);
FIELD(paged_cache_info, used_bytes, 48, 8);
/* NOLINTEND(bugprone-sizeof-expression) */

VALUE(LATENTKV_OK, 0);
VALUE(LATENTKV_ERROR_INVALID_ARGUMENT, 1);
VALUE(LATENTKV_ERROR_UNSUPPORTED, 2);
VALUE(LATENTKV_ERROR_OUT_OF_MEMORY, 3);
VALUE(LATENTKV_ERROR_NOT_FOUND, 4);
VALUE(LATENTKV_ERROR_IO, 5);
VALUE(LATENTKV_ERROR_DEVICE, 6);
VALUE(LATENTKV_ERROR_INTERNAL, 7);
VALUE(LATENTKV_DTYPE_F32, 0);
VALUE(LATENTKV_DTYPE_F16, 1);
VALUE(LATENTKV_DTYPE_BF16, 2);
VALUE(LATENTKV_DTYPE_FP8_E4M3, 3);
VALUE(LATENTKV_DTYPE_FP8_E4M3FNUZ, 4);
VALUE(LATENTKV_SHAPE_ABSORBED, 1);
VALUE(LATENTKV_SHAPE_EXPANDED, 2);
VALUE(LATENTKV_SHAPE_GROUPED, 3);
VALUE(LATENTKV_CACHE_F32, 1);
VALUE(LATENTKV_CACHE_F16, 2);
VALUE(LATENTKV_CACHE_BF16, 3);
VALUE(LATENTKV_CACHE_FP8, 4);
VALUE(LATENTKV_CACHE_FP8_FNUZ, 5);
VALUE(LATENTKV_CACHE_FP8_BLOCK, 6);
VALUE(LATENTKV_CACHE_Q8_0, 7);
VALUE(LATENTKV_CACHE_Q16, 8);
VALUE(LATENTKV_CACHE_FP8_V4, 9);
VALUE(LATENTKV_CACHE_FP8_ROW, 10);
VALUE(LATENTKV_CACHE_MXFP8, 11);
VALUE(LATENTKV_CACHE_NVFP4, 12);
VALUE(LATENTKV_ROPE_INTERLEAVED, 0);
VALUE(LATENTKV_ROPE_HALF_SPLIT, 1);
VALUE(LATENTKV_ROPE_NONE, 2);
VALUE(LATENTKV_SCALING_NONE, 0);
VALUE(LATENTKV_SCALING_LINEAR, 1);
VALUE(LATENTKV_SCALING_YARN, 2);
VALUE(LATENTKV_SCALING_LONGROPE, 3);
VALUE(LATENTKV_SCALING_LLAMA3, 4);
VALUE(LATENTKV_ATTENTION_MLA, 1);
VALUE(LATENTKV_ATTENTION_SHARED_ROW, 2);
VALUE(LATENTKV_ATTENTION_GROUPED, 3);
VALUE(LATENTKV_NORM_RMS, 1);
VALUE(LATENTKV_NORM_LAYER, 2);
VALUE(LATENTKV_MASK_CAUSAL, 0);
VALUE(LATENTKV_MASK_NONE, 1);
VALUE(LATENTKV_MASK_RANGES, 2);
VALUE(LATENTKV_MASK_TREE, 3);
VALUE(LATENTKV_MASK_SPARSE, 4);
VALUE(LATENTKV_PRECISION_EXACT, 0);
VALUE(LATENTKV_PRECISION_FAST, 1);
VALUE(LATENTKV_PAGING_PADDED, 0);
VALUE(LATENTKV_PAGING_COMPRESSED, 1);
VALUE(LATENTKV_PAGING_CONTIGUOUS, 2);
VALUE(LATENTKV_PAGING_INDIRECT, 3);
VALUE(LATENTKV_FORM_AUTOMATIC, 0);
VALUE(LATENTKV_FORM_ABSORBED, 1);
VALUE(LATENTKV_FORM_EXPANDED, 2);
