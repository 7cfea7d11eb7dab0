/* The C interface of latentkv: C99, and a stable binary interface. Link latentkv::c, or use
 * pkg-config's latentkv-c.
 *
 * Errors. A call that can fail returns a latentkv_status, and latentkv_last_error() then names the
 * cause. A failed call changes nothing, its results included. A null handle or pointer is an error
 * unless it is called optional, or is an array of no entries.
 *
 * Structs. One that starts with `struct_size` may gain fields in later releases. Zero it and set
 * the size, also where the library is to fill it in:
 *
 *     latentkv_plan_info info = {.struct_size = sizeof info};
 *
 * Fields that the caller's struct lacks count as 0, and 0 always keeps a field's feature off or at
 * its default. Fields that the library does not know must be 0, and are filled in as 0. The other
 * structs never change. No struct has padding.
 *
 * Memory. Arrays are the caller's unless their comment names another owner, and the library keeps
 * no pointer to them beyond the call or, on a GPU, the work that the call queued. Structs, and the
 * arrays marked "host", lie in host memory. All other arrays, indices included, lie in the memory
 * of the back end that does the work.
 *
 * Handles. Each has a destroy function, which accepts null. They may be destroyed in any order.
 * All but page tables and paged caches are immutable, and may be shared between threads.
 *
 * Streams. `stream` is a cudaStream_t or hipStream_t, null for the default one. A GPU back end
 * queues the call there and does not wait. The others ignore it, and have finished on return. */
#ifndef LATENTKV_LATENTKV_H
#define LATENTKV_LATENTKV_H

/* NOLINTBEGIN(modernize-*,readability-identifier-naming): this header is C. */
#include <stddef.h>
#include <stdint.h>

#define LATENTKV_VERSION_MAJOR 0
#define LATENTKV_VERSION_MINOR 1
#define LATENTKV_VERSION_PATCH 0
/** Rises with every release. */
#define LATENTKV_VERSION_NUMBER \
  (LATENTKV_VERSION_MAJOR * 1000000 + LATENTKV_VERSION_MINOR * 1000 + LATENTKV_VERSION_PATCH)

#ifdef __cplusplus
extern "C" {
#endif
#ifdef __GNUC__
#pragma GCC visibility push(default)
#endif

/** The LATENTKV_VERSION_NUMBER of the library that is running. */
int32_t latentkv_version(void);

/* ---- Errors ---- */

/** Later releases may add codes: take any but LATENTKV_OK as a failure. */
typedef int32_t latentkv_status;
enum {
  LATENTKV_OK = 0,
  LATENTKV_ERROR_INVALID_ARGUMENT = 1, /**< The input is wrong; the message names the field. */
  LATENTKV_ERROR_UNSUPPORTED = 2,      /**< Valid, but not in this release, build or machine. */
  LATENTKV_ERROR_OUT_OF_MEMORY = 3,    /**< Memory or cache pages ran out. */
  LATENTKV_ERROR_NOT_FOUND = 4,        /**< A file does not exist. */
  LATENTKV_ERROR_IO = 5,               /**< A file exists but cannot be read. */
  LATENTKV_ERROR_DEVICE = 6,           /**< A GPU or its driver failed. */
  LATENTKV_ERROR_INTERNAL = 7          /**< A C++ exception, such as an executor's, was caught. */
};

/** A one-line message about the calling thread's latest failure; "" before the first. The library
 * owns the text, and replaces it at the thread's next failure. */
const char* latentkv_last_error(void);

/* ---- Arrays ---- */

typedef int32_t latentkv_dtype;
enum {
  LATENTKV_DTYPE_F32 = 0,
  LATENTKV_DTYPE_F16 = 1,
  LATENTKV_DTYPE_BF16 = 2,
  LATENTKV_DTYPE_FP8_E4M3 = 3,    /**< Weights only. */
  LATENTKV_DTYPE_FP8_E4M3FNUZ = 4 /**< Weights only. */
};

/** An array [tokens, heads, width] whose last axis is contiguous. The call that takes it gives the
 * extents, and takes f32, f16 and bf16 unless it says otherwise. Strides count elements, and `data`
 * is aligned to one. An optional view is left out by a null `data`. */
typedef struct latentkv_input_view {
  const void* data;
  int64_t token_stride;
  int64_t head_stride;
  latentkv_dtype dtype;
  int32_t reserved; /**< 0 */
} latentkv_input_view;

/** The writable form of latentkv_input_view. Its rows must not overlap. */
typedef struct latentkv_output_view {
  void* data;
  int64_t token_stride;
  int64_t head_stride;
  latentkv_dtype dtype;
  int32_t reserved; /**< 0 */
} latentkv_output_view;

/** Views of an array [tokens, heads, width] without gaps. */
latentkv_input_view latentkv_dense_input(const void* data, latentkv_dtype dtype, int32_t heads,
                                         int32_t width);
latentkv_output_view latentkv_dense_output(void* data, latentkv_dtype dtype, int32_t heads,
                                           int32_t width);

/* ---- Shapes ---- */

typedef int32_t latentkv_shape_kind;
enum {
  /** MLA over the latent cache: one KV head, whose key is latent and rope, and whose value is the
   * latent again. */
  LATENTKV_SHAPE_ABSORBED = 1,
  /** MLA over a key and a value for every head, with one rope key that all share. */
  LATENTKV_SHAPE_EXPANDED = 2,
  /** MHA, GQA or MQA. Query head h reads KV head h / (num_heads / num_kv_heads). */
  LATENTKV_SHAPE_GROUPED = 3
};

/** The dimensions of one attention problem. Take it from latentkv_config_get_shape, or fill it in
 * from your own config; every call that takes one checks it. */
typedef struct latentkv_shape {
  size_t struct_size;
  latentkv_shape_kind kind;
  int32_t num_heads;
  int32_t num_kv_heads; /**< May be 0 where the kind implies it: 1 absorbed, num_heads expanded. */
  int32_t key_dim;      /**< Absorbed: kv_lora_rank. Expanded: qk_nope_head_dim. Or head_dim. */
  int32_t rope_dim;     /**< qk_rope_head_dim; 0 when grouped. */
  int32_t value_dim;    /**< v_head_dim. Absorbed: key_dim, or 0 for it. */
  /** The model's scale. It does not follow from the width of a cache row, so it has no default. */
  double softmax_scale;
} latentkv_shape;

/* ---- Cache layouts ---- */

/** How a cached token is stored. There is no default. docs/cache.md gives the bytes. */
typedef int32_t latentkv_cache_format;
enum {
  LATENTKV_CACHE_F32 = 1,
  LATENTKV_CACHE_F16 = 2,
  LATENTKV_CACHE_BF16 = 3,
  LATENTKV_CACHE_FP8 = 4,       /**< E4M3FN, times one scale for the whole cache. */
  LATENTKV_CACHE_FP8_FNUZ = 5,  /**< AMD's E4M3FNUZ, times one scale for the cache. */
  LATENTKV_CACHE_FP8_BLOCK = 6, /**< FlashMLA's row. Absorbed shapes only. */
  LATENTKV_CACHE_Q8_0 = 7,      /**< ggml's blocks. Widths are multiples of 32. */
  LATENTKV_CACHE_Q16 = 8,       /**< An f32 scale and int16 codes. Widths are multiples of 32. */
  /* These are for absorbed shapes only, and keep their scales in the view's scale plane. */
  LATENTKV_CACHE_FP8_V4 = 9,   /**< DeepSeek-V4's row: 584 bytes at width 512. */
  LATENTKV_CACHE_FP8_ROW = 10, /**< vLLM's indexer key: 132 bytes at width 128. */
  LATENTKV_CACHE_MXFP8 = 11,   /**< DeepSeek-V4.1's row: 528 bytes at width 512. */
  LATENTKV_CACHE_NVFP4 = 12    /**< DeepSeek-V4.1's entry: 288 bytes at width 512. */
};

/** The bytes of one token in one layer. */
typedef struct latentkv_row_sizes {
  size_t struct_size;
  int64_t key_bytes;   /**< Per KV head; for MLA, the latent. */
  int64_t rope_bytes;  /**< 0 without a rope part. */
  int64_t value_bytes; /**< Per KV head; 0 for an absorbed shape. */
  int64_t row_bytes;   /**< All heads' keys, the scales, the rope part, and all heads' values. */
  int64_t scale_bytes; /**< In the scale plane; 0 for most formats. */
} latentkv_row_sizes;

latentkv_status latentkv_shape_get_row_sizes(const latentkv_shape* shape,
                                             latentkv_cache_format format,
                                             latentkv_row_sizes* sizes);

/** Where one part (key, rope or value) of every token lies. Strides count bytes. */
typedef struct latentkv_cache_plane {
  void* data;
  int64_t page_stride;
  int64_t token_stride; /**< Between the tokens of a page. */
  int64_t head_stride;  /**< Between KV heads. Unused in the rope plane. */
} latentkv_cache_plane;

/** One layer's cache, read and written in place. A token's slot is page * page_size + its index in
 * the page. The two functions below fill it in; for another layout, set the planes yourself. */
typedef struct latentkv_cache_view {
  size_t struct_size;
  latentkv_cache_format format;
  int32_t num_kv_heads;
  int32_t key_dim;
  int32_t rope_dim;
  int32_t stored_value_dim; /**< 0 for an absorbed shape, whose values are its keys. */
  int32_t page_size;        /**< In tokens. */
  int64_t num_pages;
  latentkv_cache_plane key;    /**< For MLA, the latent. */
  latentkv_cache_plane rope;   /**< Unused when rope_dim is 0. */
  latentkv_cache_plane value;  /**< Unused when stored_value_dim is 0. */
  float fp8_scale;             /**< FP8 and FP8_FNUZ: value = code * scale. 0 means 1. */
  float fp8_value_scale;       /**< The value plane's scale. 0 means 1. */
  latentkv_cache_plane scales; /**< The key's scales. Unused when scale_bytes is 0. */
} latentkv_cache_view;

/** Views `memory` as [pages, page_size, row_bytes], each row being keys, rope, values: the MLA
 * cache of FlashMLA, vLLM and ggml. The scales lie where those put them. The view has as many whole
 * pages as `bytes` holds. For padded pages, set `num_pages` and each plane's `page_stride`. */
latentkv_status latentkv_cache_view_packed(const latentkv_shape* shape,
                                           latentkv_cache_format format, int32_t page_size,
                                           void* memory, size_t bytes, latentkv_cache_view* view);

/** Views one array [pages, page_size, kv_heads, the part's bytes] for each part: FlashInfer's ckv
 * and kpe, or its K and V. Pass null and 0 for a part that the shape lacks. */
latentkv_status latentkv_cache_view_planar(const latentkv_shape* shape,
                                           latentkv_cache_format format, int32_t page_size,
                                           void* key, size_t key_bytes, void* rope,
                                           size_t rope_bytes, void* value, size_t value_bytes,
                                           latentkv_cache_view* view);

/* ---- Configs ---- */

/** The attention of a whole model. It exists only when it is valid. */
typedef struct latentkv_config latentkv_config;

/** Which columns frequency i rotates, in a part `width` wide. */
typedef int32_t latentkv_rope_layout;
enum {
  LATENTKV_ROPE_INTERLEAVED = 0, /**< Columns 2i and 2i + 1. */
  LATENTKV_ROPE_HALF_SPLIT = 1,  /**< Columns i and i + width / 2. */
  LATENTKV_ROPE_NONE = 2         /**< Nothing is rotated. */
};

typedef int32_t latentkv_rope_scaling;
enum {
  LATENTKV_SCALING_NONE = 0,
  LATENTKV_SCALING_LINEAR = 1,
  LATENTKV_SCALING_YARN = 2,
  LATENTKV_SCALING_LONGROPE = 3,
  LATENTKV_SCALING_LLAMA3 = 4
};

/** A config's RoPE block, with the config's field names. A value in a field's comment is the
 * default that 0 selects. */
typedef struct latentkv_rope_fields {
  size_t struct_size;
  latentkv_rope_layout layout;
  latentkv_rope_scaling scaling;
  double theta;  /**< 10000 */
  double factor; /**< 1 */
  int32_t original_max_position_embeddings;
  int32_t untruncated; /**< YaRN: nonzero for "truncate": false. */
  double beta_fast;    /**< YaRN: 32 */
  double beta_slow;    /**< YaRN: 1 */
  double mscale;       /**< YaRN: 1 */
  double mscale_all_dim;
  const double* short_factor; /**< LongRoPE: host [num_factors] */
  const double* long_factor;  /**< LongRoPE: host [num_factors] */
  size_t num_factors;         /**< LongRoPE: half the rope width. */
  double low_freq_factor;     /**< llama3: 1 */
  double high_freq_factor;    /**< llama3: 4 */
  double attention_factor;    /**< The cos/sin scale that the other fields give. */
  double attn_factor;         /**< 1. Multiplies that derived scale. */
  double llama_4_scaling_beta;
} latentkv_rope_fields;

/** A model whose layers all have the same attention. 0 stands for absent or null. */
typedef struct latentkv_config_fields {
  size_t struct_size;
  int32_t num_layers;
  int32_t hidden_size;
  int32_t num_heads;
  int32_t q_lora_rank;
  int32_t kv_lora_rank; /**< Positive means MLA. */
  int32_t qk_nope_head_dim;
  int32_t qk_rope_head_dim;
  int32_t v_head_dim;               /**< Outside MLA, 0 means the head size. */
  int32_t num_key_value_heads;      /**< Ignored by MLA. 0: num_heads. */
  int32_t head_dim;                 /**< Ignored by MLA. 0: hidden_size / num_heads. */
  int32_t rotary_dim;               /**< Ignored by MLA. 0: the whole head is rotated. */
  int32_t sliding_window;           /**< In tokens, a query's own included. 0: none. */
  double softmax_scale;             /**< 0: derived from the head's width and from YaRN. */
  const latentkv_rope_fields* rope; /**< Optional. */
} latentkv_config_fields;

latentkv_status latentkv_config_create(const latentkv_config_fields* fields,
                                       latentkv_config** config);

/** Reads a config.json, params.json or GGUF file, or a checkpoint folder. `overrides` is host
 * [num_overrides], each "key=value". Unsupported in a build without the readers. */
latentkv_status latentkv_config_load(const char* path, const char* const* overrides,
                                     size_t num_overrides, latentkv_config** config);

/** A new config: the model as one of `ranks` tensor-parallel ranks holds it. */
latentkv_status latentkv_config_shard(const latentkv_config* config, int32_t ranks,
                                      latentkv_config** shard);

void latentkv_config_destroy(latentkv_config* config);

typedef struct latentkv_config_info {
  size_t struct_size;
  int32_t num_layers;
  /** Attention modules, in the order in which they run: a layer may have none, or two. The calls
   * below name one by its index, `attention`. */
  int32_t num_attentions;
  int32_t hidden_size;
  int32_t head_size; /**< The width of the widest cached key. */
  /** What the reader assumed or did not understand, one line each, or "". Owned by the config. */
  const char* warnings;
} latentkv_config_info;

latentkv_status latentkv_config_get_info(const latentkv_config* config, latentkv_config_info* info);

typedef int32_t latentkv_attention_kind;
enum {
  LATENTKV_ATTENTION_MLA = 1,
  LATENTKV_ATTENTION_SHARED_ROW = 2, /**< DeepSeek-V4: one row is every head's key and value. */
  LATENTKV_ATTENTION_GROUPED = 3     /**< MHA, GQA or MQA. */
};

/** What is derived for one module. A size that its kind does not use is 0. */
typedef struct latentkv_attention_info {
  size_t struct_size;
  latentkv_attention_kind kind;
  int32_t num_heads;
  int32_t num_kv_heads; /**< In the cache. */
  int32_t head_size;    /**< One cached key: for MLA, kv_lora_rank + rope_dim. */
  int32_t qk_head_dim;  /**< One head's query, as the projections make it. */
  int32_t v_head_dim;   /**< One head's output. */
  int32_t q_lora_rank;
  int32_t kv_lora_rank;
  int32_t qk_nope_head_dim;
  int32_t rope_dim; /**< Rotated columns, unless rope_layout is NONE. */
  latentkv_rope_layout rope_layout;
  int32_t sliding_window; /**< In tokens, a query's own included. 0: none. */
  int32_t index_top_k;    /**< The keys that a sparse-attention indexer selects. 0: no indexer. */
  int32_t has_sinks;
  double softmax_scale;
  double latent_norm_eps; /**< For the RMSNorms on the query latent and the KV latent. */
  double query_scale;     /**< Multiplies the whole query. */
  double latent_scale;    /**< Multiplies the normalised KV latent. */
  /** Features of the module that the library cannot describe, one line each. Unless it is "", the
   * fields above describe the module only in part. Owned by the config. */
  const char* undescribed;
} latentkv_attention_info;

latentkv_status latentkv_config_get_attention_info(const latentkv_config* config, int32_t attention,
                                                   latentkv_attention_info* info);

/** The shape of attention over the module's cache: absorbed for MLA, otherwise grouped. */
latentkv_status latentkv_config_get_shape(const latentkv_config* config, int32_t attention,
                                          latentkv_shape* shape);

/** MLA's expanded shape, for prefill. Unsupported for the other kinds. */
latentkv_status latentkv_config_get_expanded_shape(const latentkv_config* config, int32_t attention,
                                                   latentkv_shape* shape);

/** The cache that one sequence of `tokens` tokens needs in all layers, partly filled pages not
 * counted. */
latentkv_status latentkv_config_get_cache_bytes(const latentkv_config* config,
                                                latentkv_cache_format format, int64_t tokens,
                                                int64_t* bytes);

/** For each of `positions`, host [tokens], writes a row of `cos_sin`, host [tokens, rope_dim]: each
 * pair's cosine, then each pair's sine, times the config's cos/sin scale. Only LongRoPE reads
 * `prompt_length`. Unsupported where rope_layout is NONE. */
latentkv_status latentkv_config_get_cos_sin(const latentkv_config* config, int32_t attention,
                                            const int32_t* positions, size_t tokens,
                                            int64_t prompt_length, float* cos_sin);

/** For each of `positions`, host [tokens], writes to `token_scales`, host [tokens], the factor by
 * which the model multiplies a query there. It is 1 unless llama_4_scaling_beta is set. */
latentkv_status latentkv_config_get_token_scales(const latentkv_config* config, int32_t attention,
                                                 const int32_t* positions, size_t tokens,
                                                 float* token_scales);

/* ---- Back ends ---- */

/** A back end runs the operations, and determines which memory the arrays are in. */
typedef struct latentkv_backend latentkv_backend;

typedef void (*latentkv_task)(const void* context, int worker);

/** The engine's fork-join pool. Calls task(context, w) once for each w in [0, count), and returns
 * when all have finished. Tasks never wait for each other, so they may also run one after
 * another. */
typedef void (*latentkv_executor)(void* pool, int count, latentkv_task task, const void* context);

typedef struct latentkv_cpu_options {
  size_t struct_size;
  /** With an executor, the number of parts that work is split into: at least 1. Otherwise OpenMP's
   * threads, 0 meaning its default. */
  int32_t threads;
  int32_t reserved;           /**< 0 */
  latentkv_executor executor; /**< Optional. Replaces OpenMP. */
  void* pool;                 /**< Passed to `executor`. Must outlive the back end and its plans. */
  /** Optional, such as "avx2". Otherwise LATENTKV_CPU_ISA decides, or the fastest is taken. */
  const char* instruction_set;
} latentkv_cpu_options;

/** `options` is optional. */
latentkv_status latentkv_backend_create_cpu(const latentkv_cpu_options* options,
                                            latentkv_backend** backend);

/** Slow, in double precision, on the calling thread. It defines every result. */
latentkv_status latentkv_backend_create_reference(latentkv_backend** backend);

/** Unsupported in a build without that back end. `device` counts from 0. */
latentkv_status latentkv_backend_create_cuda(int32_t device, latentkv_backend** backend);
latentkv_status latentkv_backend_create_hip(int32_t device, latentkv_backend** backend);

typedef struct latentkv_cuda_options {
  size_t struct_size;
  int32_t device;
  int32_t reserved; /**< 0 */
  /** Optional: "mma" or, on sm_90, "wgmma". Otherwise LATENTKV_CUDA_ISA decides, or "mma" is taken.
   */
  const char* instruction_set;
} latentkv_cuda_options;

/** `options` is optional. */
latentkv_status latentkv_backend_create_cuda_with_options(const latentkv_cuda_options* options,
                                                          latentkv_backend** backend);

void latentkv_backend_destroy(latentkv_backend* backend);

typedef struct latentkv_backend_info {
  size_t struct_size;
  const char* name;  /**< Such as "cpu-avx2". Owned by the back end. */
  int32_t threads;   /**< The host threads that one call is spread over. */
  int32_t is_device; /**< Nonzero for device memory, which host code must not access. */
} latentkv_backend_info;

latentkv_status latentkv_backend_get_info(const latentkv_backend* backend,
                                          latentkv_backend_info* info);

/* ---- Memory ---- */

/** A block of a back end's memory. A convenience: every call takes the engine's own memory too. */
typedef struct latentkv_buffer latentkv_buffer;

/** Zeroed, and aligned to 64 bytes. */
latentkv_status latentkv_buffer_create(const latentkv_backend* backend, size_t bytes,
                                       latentkv_buffer** buffer);

/** The first byte, valid until the buffer is destroyed. Null for a null buffer. */
void* latentkv_buffer_data(const latentkv_buffer* buffer);

void latentkv_buffer_destroy(latentkv_buffer* buffer);

/** Copy `bytes` from and to host memory, after the work on `stream`, and wait for the copy. */
latentkv_status latentkv_upload(const latentkv_backend* backend, const void* host, void* target,
                                size_t bytes, void* stream);
latentkv_status latentkv_download(const latentkv_backend* backend, const void* source, void* host,
                                  size_t bytes, void* stream);

/* ---- Cache operations ----
 * Slot -1 is skipped. A CPU back end refuses any other slot outside the cache; a GPU back end
 * cannot report one, and reads and writes nothing through it. */

/** A part that the cache lacks is not touched. */
typedef struct latentkv_write_args {
  size_t struct_size;
  size_t tokens;
  const int64_t* slots;      /**< [tokens], all different. */
  latentkv_input_view key;   /**< [tokens, kv_heads, key_dim]; for MLA, the normalised latent. */
  latentkv_input_view rope;  /**< [tokens, 1, rope_dim], rotated. */
  latentkv_input_view value; /**< [tokens, kv_heads, stored_value_dim] */
} latentkv_write_args;

/** Quantises token t into slots[t]. Values beyond the format's range saturate. */
latentkv_status latentkv_write_cache(const latentkv_backend* backend,
                                     const latentkv_cache_view* cache,
                                     const latentkv_write_args* args, void* stream);

typedef struct latentkv_gather_args {
  size_t struct_size;
  size_t tokens;
  const int64_t* slots;       /**< [tokens] */
  latentkv_output_view key;   /**< [tokens, kv_heads, key_dim] */
  latentkv_output_view rope;  /**< [tokens, 1, rope_dim] */
  latentkv_output_view value; /**< [tokens, kv_heads, stored_value_dim] */
} latentkv_gather_args;

/** Dequantises slots[t] into token t; -1 gives zeros. */
latentkv_status latentkv_gather_cache(const latentkv_backend* backend,
                                      const latentkv_cache_view* cache,
                                      const latentkv_gather_args* args, void* stream);

/** Copies the stored bytes of slot from[i] to slot to[i], both [count], as if one after another.
 * The two caches may be the same. They must have the same format, widths and FP8 scales. */
latentkv_status latentkv_copy_cache(const latentkv_backend* backend,
                                    const latentkv_cache_view* source, const int64_t* from,
                                    const latentkv_cache_view* target, const int64_t* to,
                                    size_t count, void* stream);

/* ---- Norms and RoPE ---- */

typedef int32_t latentkv_norm_kind;
enum {
  LATENTKV_NORM_RMS = 1,  /**< x / sqrt(mean(x^2) + epsilon) * weight + bias */
  LATENTKV_NORM_LAYER = 2 /**< LayerNorm: the RMS formula applied to x - mean(x). */
};

typedef struct latentkv_row_norm {
  size_t struct_size;
  latentkv_norm_kind kind;
  float epsilon;
  latentkv_input_view weight; /**< [width]. Its strides are not read. */
  latentkv_input_view bias;   /**< Optional, [width]. Its strides are not read. */
} latentkv_row_norm;

/** Rotates columns [first_column, first_column + width) of each row; the others pass through. */
typedef struct latentkv_rotation {
  size_t struct_size;
  latentkv_rope_layout layout;
  int32_t width;
  int32_t first_column;
  int32_t table_rows;
  /** [table_rows, 1, width], in rows as latentkv_config_get_cos_sin writes them. */
  latentkv_input_view cos_sin;
  /** Optional, [tokens]: each token's row of the table. Without it, token t takes row t. */
  const int32_t* positions;
  /** Nonzero, with the interleaved layout, writes pair i to columns i and i + width / 2, as
   * transformers does for DeepSeek. latentkv_transform_rows cannot do it in place. */
  int32_t deinterleave;
  int32_t reserved; /**< 0 */
} latentkv_rotation;

typedef struct latentkv_transform_args {
  size_t struct_size;
  latentkv_input_view input; /**< [tokens, heads, width] */
  /** [tokens, heads, width]. Aliases `input` exactly, or does not overlap it. */
  latentkv_output_view output;
  int32_t tokens;
  int32_t heads; /**< 0 means 1. */
  int32_t width;
  float scale;                       /**< 0 means 1. */
  const latentkv_row_norm* norm;     /**< Optional. */
  const latentkv_rotation* rotation; /**< Optional. */
  const float* token_scales;         /**< Optional, [tokens]: multiplies `scale`. */
  /** Optional, [tokens, heads, width]: logits, whose sigmoid multiplies the row. */
  latentkv_input_view gate;
  int32_t gate_per_head; /**< Nonzero if `gate` is [tokens, heads, 1] instead. */
  int32_t reserved;      /**< 0 */
} latentkv_transform_args;

/** Normalises, rotates, scales and gates each row, in that order, and rounds once. */
latentkv_status latentkv_transform_rows(const latentkv_backend* backend,
                                        const latentkv_transform_args* args, void* stream);

/** MLA's new tokens as kv_a_proj_with_mqa outputs them. */
typedef struct latentkv_latent_args {
  size_t struct_size;
  size_t tokens;
  const int64_t* slots;              /**< [tokens], all different. -1 is skipped. */
  latentkv_input_view latent;        /**< [tokens, 1, key_dim] */
  latentkv_input_view rope;          /**< [tokens, 1, rope_dim]. Unused at width 0. */
  const latentkv_row_norm* norm;     /**< Optional. Applied to the latent. */
  const latentkv_rotation* rotation; /**< Optional. Applied to the rope key. */
  float scale;                       /**< Multiplies the normalised latent. 0 means 1. */
  int32_t reserved;                  /**< 0 */
} latentkv_latent_args;

/** latentkv_write_cache for an absorbed shape, fused with the norm and the rotation. Interleaved
 * rope columns stay interleaved, unless the rotation's `deinterleave` asks for transformers' order.
 */
latentkv_status latentkv_write_latents(const latentkv_backend* backend,
                                       const latentkv_cache_view* cache,
                                       const latentkv_latent_args* args, void* stream);

/* ---- Attention ---- */

/** The kernel chosen for one shape, format, mask and set of capacities. */
typedef struct latentkv_plan latentkv_plan;

/** Which keys a query sees. A sequence has q queries and kv_len keys. */
typedef int32_t latentkv_mask_kind;
enum {
  LATENTKV_MASK_CAUSAL = 0, /**< Aligned to the end: query i sees keys up to kv_len - q + i. */
  LATENTKV_MASK_NONE = 1,   /**< All keys. */
  LATENTKV_MASK_RANGES = 2, /**< One range of positions for each query: windows, shards. */
  /** A bit mask over the last q <= 64 keys; all earlier keys are seen. */
  LATENTKV_MASK_TREE = 3,
  LATENTKV_MASK_SPARSE = 4 /**< A list of slots for each query. Lengths and pages are not read. */
};

typedef int32_t latentkv_precision;
enum {
  LATENTKV_PRECISION_EXACT = 0, /**< f32 arithmetic. */
  LATENTKV_PRECISION_FAST = 1   /**< On CPUs, int16 where faster, and no PV for negligible keys. */
};

typedef struct latentkv_plan_options {
  size_t struct_size;
  latentkv_cache_format cache_format;
  latentkv_mask_kind mask;
  latentkv_precision precision;
  /** Nonzero makes a row's bits independent of its batch, its pages, the workers and chunking. */
  int32_t batch_invariant;
  int32_t max_sequences;    /**< 0 means 1. */
  int32_t max_query_tokens; /**< Total over the batch. 0 means 1. */
  int32_t max_kv_length;    /**< Keys of a sequence, or sparse slots of a query. 0 means 2^20. */
  int32_t max_workers;      /**< Workers per call. 0 means the back end's thread count. */
  /** The format of the calls' extra_cache, or 0 if they have none. It needs a sparse mask and an
   * absorbed shape, and max_kv_length then bounds sparse_width + extra_width. */
  latentkv_cache_format extra_cache_format;
  int32_t reserved; /**< 0 */
} latentkv_plan_options;

latentkv_status latentkv_plan_create(const latentkv_backend* backend, const latentkv_shape* shape,
                                     const latentkv_plan_options* options, latentkv_plan** plan);

void latentkv_plan_destroy(latentkv_plan* plan);

typedef struct latentkv_plan_info {
  size_t struct_size;
  const char* kernel_name; /**< Such as "avx2-f32-512+64". Owned by the plan. */
  size_t workspace_bytes;
  int32_t num_phases;
  int32_t max_workers;
} latentkv_plan_info;

latentkv_status latentkv_plan_get_info(const latentkv_plan* plan, latentkv_plan_info* info);

/** How a position in sequence s finds its slot. */
typedef int32_t latentkv_paging;
enum {
  /** `pages` is [num_sequences, row_stride]: FlashMLA's and vLLM's block table. */
  LATENTKV_PAGING_PADDED = 0,
  /** The sequence's pages run from pages[page_offsets[s]] up to pages[page_offsets[s + 1]]:
   * FlashInfer's table. */
  LATENTKV_PAGING_COMPRESSED = 1,
  /** The sequence fills consecutive slots from first_slots[s]. */
  LATENTKV_PAGING_CONTIGUOUS = 2,
  /** The sequence's pages start at pages[page_offsets[s]]. Those [num_sequences] offsets may be in
   * any order. */
  LATENTKV_PAGING_INDIRECT = 3
};

/** The sequences of one call; prefill and decode may be mixed. Fill it in from your own tables, or
 * with latentkv_page_table_get_batch. Only the arrays that `paging` names are read. */
typedef struct latentkv_batch {
  size_t struct_size;
  int32_t num_sequences;
  /** The length of every per-token array: at least query_offsets[num_sequences]. */
  int32_t num_tokens;
  /** [num_sequences + 1]. Sequence s has tokens query_offsets[s] up to query_offsets[s + 1]. */
  const int32_t* query_offsets;
  const int32_t* kv_lengths; /**< [num_sequences]: cached keys, the queries' own included. */
  latentkv_paging paging;
  int32_t row_stride;          /**< Padded. */
  const int32_t* pages;        /**< Padded and compressed. Unneeded entries may hold anything. */
  size_t num_page_entries;     /**< Compressed: the length of `pages`. */
  const int32_t* page_offsets; /**< Compressed: [num_sequences + 1] */
  const int32_t* first_slots;  /**< Contiguous: [num_sequences] */
  /** Optional: at least the sum of kv_lengths, also in every replay of a graph. It bounds the work
   * of MLA's expanded form on a GPU, where a sequence beyond it gets NaN. 0 means unknown. */
  int64_t max_total_kv_length;
} latentkv_batch;

/** Positions [begin, end) of a sequence. What lies outside [0, kv_len) is ignored. */
typedef struct latentkv_key_range {
  int32_t begin;
  int32_t end;
} latentkv_key_range;

/** One call's arguments. Only the mask array that the plan's mask kind names is read. */
typedef struct latentkv_attention_args {
  size_t struct_size;
  const latentkv_batch* batch;
  latentkv_input_view query;      /**< [tokens, heads, key_dim] */
  latentkv_input_view query_rope; /**< [tokens, heads, rope_dim], rotated. Unused at width 0. */
  latentkv_output_view output;    /**< [tokens, heads, value_dim]. Zeros if a row sees nothing. */
  /** Optional, f32 [tokens, heads, 1]: the natural log of the softmax's denominator, without the
   * sink. -infinity for a row that sees nothing. */
  latentkv_output_view lse;
  /** Optional, [heads]: a logit that joins the denominator only. When states are merged, pass it to
   * the last call alone. */
  const float* sinks;
  const latentkv_key_range* ranges; /**< [tokens] */
  const uint64_t* tree;             /**< [tokens]. Bit j: the query sees draft token j. */
  const int32_t* sparse_slots;      /**< [tokens, sparse_width]; -1 is skipped. */
  int32_t sparse_width;
  /** Nonzero skips scheduling, for the later layers of a step. The workspace must hold this plan's
   * schedule for the same lengths and ranges and, on a GPU, for a page table of the same size and
   * offsets. */
  int32_t reuse_schedule;
  /** Optional, [tokens]: only this many of a token's sparse_slots are read. */
  const int32_t* sparse_lengths;
  /** Optional: a second cache, whose keys join the sparse mask's in one softmax. It has the first
   * cache's widths and FP8 scale, but its own format and page size. */
  const latentkv_cache_view* extra_cache;
  const int32_t* extra_slots;   /**< [tokens, extra_width]; -1 is skipped. */
  const int32_t* extra_lengths; /**< Optional, as sparse_lengths. */
  int32_t extra_width;
  int32_t reserved; /**< 0 */
  /** Optional with a causal or ranges mask, [tokens]. In a sequence of q <= 64 queries, bit j says
   * whether the query sees the j-th of the last q keys. Longer sequences ignore it. */
  const uint64_t* drafts;
} latentkv_attention_args;

/** Attends, on the back end's threads or on `stream`. `workspace` is scratch memory of at least the
 * plan's workspace_bytes, and concurrent calls need one each. On success nothing is allocated. */
latentkv_status latentkv_plan_attend(const latentkv_plan* plan, const latentkv_cache_view* cache,
                                     const latentkv_attention_args* args, void* workspace,
                                     size_t workspace_bytes, void* stream);

/** latentkv_plan_attend on threads that are already running: for each phase in [0, num_phases),
 * every worker in [0, workers) calls this with the same arguments, and then all meet at the
 * engine's barrier. If phase 0 fails, the later phases fail too and write nothing. */
latentkv_status latentkv_plan_run_phase(const latentkv_plan* plan, int32_t phase, int32_t worker,
                                        int32_t workers, const latentkv_cache_view* cache,
                                        const latentkv_attention_args* args, void* workspace,
                                        size_t workspace_bytes);

/** Checks every size and index of a call whose batch and mask arrays are host arrays, and names the
 * first bad one. CPU back ends do so in every call; a GPU back end cannot. */
latentkv_status latentkv_plan_validate(const latentkv_plan* plan, const latentkv_cache_view* cache,
                                       const latentkv_attention_args* args);

/* ---- Merging and weight matmuls ---- */

/** The result of attention over a subset of the keys. */
typedef struct latentkv_attention_state {
  latentkv_input_view output; /**< [tokens, heads, width] */
  latentkv_input_view lse;    /**< f32 [tokens, heads, 1]. An infinite value marks an empty row. */
} latentkv_attention_state;

typedef struct latentkv_merge_args {
  size_t struct_size;
  const latentkv_attention_state* states; /**< Host [num_states] */
  int32_t num_states;                     /**< Up to 64 are merged without an allocation. */
  int32_t tokens;
  int32_t heads;
  int32_t width;
  latentkv_output_view output; /**< [tokens, heads, width]. May alias a state's output. */
  latentkv_output_view lse;    /**< Optional, f32 [tokens, heads, 1]. May alias a state's lse. */
  const float* sinks;          /**< Optional, [heads] */
} latentkv_merge_args;

/** Merges states over disjoint keys into the state over their union. */
latentkv_status latentkv_merge_states(const latentkv_backend* backend,
                                      const latentkv_merge_args* args, void* stream);

/** A window of rows x cols weights, from [first_row, first_col] of a stored row-major matrix. */
typedef struct latentkv_weight_view {
  size_t struct_size;
  const void* data;   /**< Element [0, 0] of the stored matrix. */
  int64_t row_stride; /**< In elements. */
  latentkv_dtype dtype;
  int32_t rows;
  int32_t cols;
  int32_t first_row;
  int32_t first_col;
  int32_t block_rows;       /**< With `scales`. */
  int32_t block_cols;       /**< With `scales`. */
  int32_t scale_row_stride; /**< With `scales`. */
  /** Optional. Stored element [r, c] is multiplied by
   * scales[r / block_rows * scale_row_stride + c / block_cols]. */
  const float* scales;
} latentkv_weight_view;

typedef struct latentkv_product_args {
  size_t struct_size;
  /** Head 0's matrix. Head h's starts h * head_row_step rows further down, so MLA's absorbed
   * matrices are submatrices of kv_b_proj. */
  const latentkv_weight_view* weights;
  latentkv_input_view input;   /**< [tokens, heads, cols]; transposed, [tokens, heads, rows]. */
  latentkv_output_view output; /**< [tokens, heads, rows]; transposed, [tokens, heads, cols]. */
  const float* bias;           /**< Optional, [heads, the output's width] */
  int32_t tokens;
  int32_t heads; /**< 0 means 1. */
  int32_t head_row_step;
  int32_t transposed;
  /** Nonzero makes a token's bits independent of the other tokens and the thread count. */
  int32_t batch_invariant;
  int32_t reserved; /**< 0 */
} latentkv_product_args;

/** For each token and head, output = weights * input + bias. Input and output must not overlap. */
latentkv_status latentkv_multiply(const latentkv_backend* backend,
                                  const latentkv_product_args* args, void* stream);

/* ---- Page tables ----
 * All their arrays are host arrays. For a GPU back end, upload those that a call is to read. */

/** Which pages belong to which sequence. Pages are shared, and copied on write. It holds indices
 * only, so one table serves every layer. Not thread-safe.
 *
 * Running out of pages is LATENTKV_ERROR_OUT_OF_MEMORY and changes nothing. */
typedef struct latentkv_page_table latentkv_page_table;

/** Names a sequence of one table. Ids are never reused, so a stale id is an error. */
typedef int64_t latentkv_sequence_id;

latentkv_status latentkv_page_table_create(int64_t num_pages, int32_t page_size,
                                           latentkv_page_table** table);

void latentkv_page_table_destroy(latentkv_page_table* table);

typedef struct latentkv_page_table_info {
  size_t struct_size;
  int32_t page_size;
  int32_t num_pages;
  int32_t free_pages;
  int32_t shared_pages; /**< Pages that more than one sequence holds. */
  int32_t peak_pages;   /**< No page beyond this count has been handed out. */
  int32_t num_sequences;
  int64_t num_tokens; /**< The sum of the sequences' lengths. */
} latentkv_page_table_info;

latentkv_status latentkv_page_table_get_info(const latentkv_page_table* table,
                                             latentkv_page_table_info* info);

/** Starts an empty sequence. */
latentkv_status latentkv_page_table_add_sequence(latentkv_page_table* table,
                                                 latentkv_sequence_id* id);

/** Starts a sequence with the tokens of `parent`. It takes no page until one of the two grows. */
latentkv_status latentkv_page_table_fork(latentkv_page_table* table, latentkv_sequence_id parent,
                                         latentkv_sequence_id* child);

/** Ends a sequence, and frees the pages that no other sequence holds. */
latentkv_status latentkv_page_table_release(latentkv_page_table* table, latentkv_sequence_id id);

latentkv_status latentkv_page_table_get_length(const latentkv_page_table* table,
                                               latentkv_sequence_id id, int32_t* length);

/** Keeps the first `length` tokens. */
latentkv_status latentkv_page_table_truncate(latentkv_page_table* table, latentkv_sequence_id id,
                                             int32_t length);

/** What the engine must do in every layer: first latentkv_copy_cache, then write the new tokens.
 * The arrays are the table's, valid until its next successful append or commit_path. */
typedef struct latentkv_slot_changes {
  size_t struct_size;
  size_t num_copies;
  const int64_t* copy_from; /**< [num_copies] */
  const int64_t* copy_to;   /**< [num_copies] */
  size_t num_slots;
  const int64_t* slots; /**< [num_slots]: where each new token goes, sequence after sequence. */
} latentkv_slot_changes;

/** Makes room for tokens[i] more tokens in sequence ids[i], both [count]: in every sequence, or on
 * failure in none. */
latentkv_status latentkv_page_table_append(latentkv_page_table* table,
                                           const latentkv_sequence_id* ids, const int32_t* tokens,
                                           size_t count, latentkv_slot_changes* changes);

/** Keeps the draft tokens at the increasing indices `accepted`, [num_accepted], and compacts them.
 * The draft is the sequence's last `draft_tokens` tokens. `changes` gets copies only. */
latentkv_status latentkv_page_table_commit_path(latentkv_page_table* table, latentkv_sequence_id id,
                                                int32_t draft_tokens, const int32_t* accepted,
                                                size_t num_accepted,
                                                latentkv_slot_changes* changes);

/** The batch in which sequence ids[i] has query_tokens[i] queries, both [count]. Its arrays are the
 * table's: a snapshot, valid until the next successful call of this function. */
latentkv_status latentkv_page_table_get_batch(latentkv_page_table* table,
                                              const latentkv_sequence_id* ids,
                                              const int32_t* query_tokens, size_t count,
                                              latentkv_batch* batch);

/* ---- MLA between the projections ---- */

typedef int32_t latentkv_mla_form;
enum {
  LATENTKV_FORM_AUTOMATIC = 0, /**< Each sequence takes the form with fewer operations. */
  LATENTKV_FORM_ABSORBED = 1,
  LATENTKV_FORM_EXPANDED = 2
};

typedef struct latentkv_layer_options {
  size_t struct_size;
  const latentkv_plan_options* plan;
  latentkv_mla_form form; /**< MLA only. */
  int32_t chunk_keys; /**< MLA only: the keys that the expanded form holds at once. 0 means 512. */
  /** On a GPU, f16 or bf16 activations put every matmul on matrix cores. A CPU keeps f32. */
  latentkv_dtype activation_type;
  int32_t reserved; /**< 0 */
} latentkv_layer_options;

typedef struct latentkv_layer_info {
  size_t struct_size;
  const char* kernel_name; /**< The kernel that decoding runs. Owned by the handle. */
  size_t workspace_bytes;  /**< Layers that run one after another may share one workspace. */
  int32_t selection_width; /**< Entries of `selection` for each token; 0 without an indexer. */
  int32_t reserved;
} latentkv_layer_info;

/** From each head's query to each head's output, over the latent cache. It holds no weights. */
typedef struct latentkv_latent_attention latentkv_latent_attention;

/** `expanded` is an expanded shape, as from latentkv_config_get_expanded_shape. */
latentkv_status latentkv_latent_attention_create(const latentkv_backend* backend,
                                                 const latentkv_shape* expanded,
                                                 int32_t kv_lora_rank,
                                                 const latentkv_layer_options* options,
                                                 latentkv_latent_attention** attention);

void latentkv_latent_attention_destroy(latentkv_latent_attention* attention);

latentkv_status latentkv_latent_attention_get_info(const latentkv_latent_attention* attention,
                                                   latentkv_layer_info* info);

/** As latentkv_plan_attend, at the expanded shape's widths. `kv_b_proj` is
 * [heads * (key_dim + value_dim), kv_lora_rank]. */
latentkv_status latentkv_latent_attention_attend(const latentkv_latent_attention* attention,
                                                 const latentkv_cache_view* cache,
                                                 const latentkv_weight_view* kv_b_proj,
                                                 const latentkv_attention_args* args,
                                                 void* workspace, size_t workspace_bytes,
                                                 void* stream);

/* ---- Checkpoints and layers ---- */

/** A source of tensors. */
typedef struct latentkv_checkpoint latentkv_checkpoint;

/** Maps a safetensors or GGUF file, a shard index or a folder. The files must not change while
 * weights made from them exist. Unsupported in a build without the readers. */
latentkv_status latentkv_checkpoint_open(const char* path, latentkv_checkpoint** checkpoint);

/** Random weights for any config. `matrix_type` may be an FP8 type. */
latentkv_status latentkv_checkpoint_create_dummy(latentkv_dtype matrix_type, uint64_t seed,
                                                 latentkv_checkpoint** checkpoint);

void latentkv_checkpoint_destroy(latentkv_checkpoint* checkpoint);

/** The weights of one attention module of any kind, in host memory. */
typedef struct latentkv_weights latentkv_weights;

typedef struct latentkv_weight_options {
  size_t struct_size;
  /** Optional, such as "model.layers.0.self_attn". By default the checkpoint's name for the module.
   */
  const char* prefix;
  int32_t rank;  /**< Take only the heads of this tensor-parallel rank, */
  int32_t ranks; /**< among so many. 0 means 1. */
  int32_t allow_unused_tensors;
  int32_t reserved; /**< 0 */
} latentkv_weight_options;

/** `config` is the whole model's, also for one rank; a loaded one says how its checkpoint is
 * quantised. `options` is optional. */
latentkv_status latentkv_weights_create(const latentkv_config* config, int32_t attention,
                                        const latentkv_checkpoint* checkpoint,
                                        const latentkv_weight_options* options,
                                        latentkv_weights** weights);

void latentkv_weights_destroy(latentkv_weights* weights);

/** A whole attention module: projections, RoPE, cache write, key selection and attention. */
typedef struct latentkv_layer latentkv_layer;

/** Layers made from the same weights on one back end share one copy of them. */
latentkv_status latentkv_layer_create(const latentkv_backend* backend,
                                      const latentkv_weights* weights,
                                      const latentkv_layer_options* options,
                                      latentkv_layer** layer);

void latentkv_layer_destroy(latentkv_layer* layer);

latentkv_status latentkv_layer_get_info(const latentkv_layer* layer, latentkv_layer_info* info);

/** Lets the layers of a step share RoPE's tables and attention's schedule on a GPU. It serves one
 * call at a time, and needs the arguments' open_step and step: with arrays of your own, a counter
 * of their changes. A layer reuses them only if it directly follows the layer added before it, with
 * the same step, stream and index arrays. */
typedef struct latentkv_step_schedule latentkv_step_schedule;

latentkv_status latentkv_step_schedule_create(latentkv_step_schedule** schedule);

void latentkv_step_schedule_destroy(latentkv_step_schedule* schedule);

/** Admits a layer; latentkv_layer_forward refuses any other. May allocate back end memory. */
latentkv_status latentkv_step_schedule_add(latentkv_step_schedule* schedule,
                                           const latentkv_layer* layer);

/** Makes the next layer of each kind schedule again. */
latentkv_status latentkv_step_schedule_reset(latentkv_step_schedule* schedule);

/** One step through a layer. latentkv_paged_cache_get_step fills in all that concerns the cache. A
 * per-token array has the batch's num_tokens entries. */
typedef struct latentkv_layer_args {
  size_t struct_size;
  const latentkv_cache_view* cache; /**< The module's rows; for DeepSeek-V4, its window. */
  const latentkv_batch* batch;      /**< The new tokens are counted in kv_lengths. */
  const int32_t* positions;         /**< [tokens] */
  const int64_t* slots;             /**< [tokens]; -1 is skipped. */
  latentkv_input_view input;        /**< [tokens, 1, the module's input width] */
  latentkv_output_view output;      /**< [tokens, 1, hidden_size]. May be the input's memory. */
  const uint64_t* drafts;           /**< Optional, as in latentkv_attention_args. */
  const int32_t* prompt_lengths;    /**< Optional, [num_sequences], for LongRoPE. */
  const latentkv_cache_view* index_cache; /**< For a module with its own indexer. */
  /** [tokens, selection_width]. A module with an indexer writes it, unless it is null. A module
   * that shares an earlier one's selection reads it. */
  int32_t* selection;
  /* For compressed KV. Of the two batches, only the page tables are read. */
  const latentkv_cache_view* entries;
  const latentkv_batch* entry_table;
  const latentkv_cache_view* state;
  const latentkv_batch* state_table;
  /* For a layer whose plan has that mask, as in latentkv_attention_args. */
  const latentkv_key_range* ranges;
  const uint64_t* tree;
  const int32_t* sparse_slots;
  int32_t sparse_width;
  int32_t reserved; /**< 0 */
  /** Optional, host. The call is refused unless it points to the value `step`. */
  const int64_t* open_step;
  int64_t step;
  latentkv_step_schedule* schedule; /**< Optional. Pass the same to all layers of a step. */
} latentkv_layer_args;

/** Caches the new tokens and writes the output. On success nothing is allocated. */
latentkv_status latentkv_layer_forward(const latentkv_layer* layer, const latentkv_layer_args* args,
                                       void* workspace, size_t workspace_bytes, void* stream);

/** Checks every index of a call whose index arrays are host arrays, and that they agree. CPU back
 * ends do so in every call; a GPU back end cannot. */
latentkv_status latentkv_layer_validate(const latentkv_layer* layer,
                                        const latentkv_layer_args* args);

/* ---- Paged caches ----
 * The arrays that these calls take are host arrays. A call that takes a stream waits for it. */

/** The rows of all a model's modules, and the sequences in them. Not thread-safe. */
typedef struct latentkv_paged_cache latentkv_paged_cache;

/** Give budget_bytes, max_tokens or both; the smaller cache wins. docs/serving.md has more. */
typedef struct latentkv_cache_options {
  size_t struct_size;
  int64_t budget_bytes;
  int64_t max_tokens;
  latentkv_cache_format cache_format;
  latentkv_cache_format entry_format; /**< Compressed entries. 0: as cache_format. */
  latentkv_cache_format index_format; /**< Indexer keys. 0: what suits cache_format. */
  int32_t page_size;                  /**< 0 means 64. */
  float fp8_scale;                    /**< 0 means 1. */
  /** Nonzero releases the pages that sliding windows have passed. Always on for DeepSeek-V4. */
  int32_t trim_windows;
  int32_t max_sequences;   /**< With trimmed windows. 0 means 16. */
  int32_t max_step_tokens; /**< With trimmed windows. 0 means 2048. */
  int32_t max_rollback;    /**< With trimmed windows. 0 means 8, and -1 none. */
  /** Nonzero if your own layers write the rows with `deinterleave`, for exports to record. */
  int32_t deinterleaved;
} latentkv_cache_options;

/** For one tensor-parallel rank, `config` is its shard. */
latentkv_status latentkv_paged_cache_create(const latentkv_backend* backend,
                                            const latentkv_config* config,
                                            const latentkv_cache_options* options,
                                            latentkv_paged_cache** cache);

void latentkv_paged_cache_destroy(latentkv_paged_cache* cache);

/** The counts of pages leave out those of trimmed windows. */
typedef struct latentkv_paged_cache_info {
  size_t struct_size;
  int32_t tokens_per_page;
  int32_t num_pages;
  int32_t available_pages; /**< Held by no sequence. */
  int32_t cached_pages;    /**< Those of the available ones that hold prefixes. */
  int32_t shared_pages;
  int32_t num_sequences;
  int64_t num_tokens;
  int64_t capacity_bytes;
  int64_t used_bytes;
} latentkv_paged_cache_info;

latentkv_status latentkv_paged_cache_get_info(const latentkv_paged_cache* cache,
                                              latentkv_paged_cache_info* info);

/** Starts a sequence with the longest cached prefix of `prompt`, [num_tokens], in whole pages, but
 * never with all of it. Only prefixes cached with the same `salt` match. `prompt` may be empty. */
latentkv_status latentkv_paged_cache_add_sequence(latentkv_paged_cache* cache,
                                                  const int32_t* prompt, size_t num_tokens,
                                                  uint64_t salt, latentkv_sequence_id* id);

/** Offers a sequence's whole pages to later prompts. `tokens` are the ids of its first tokens,
 * which every layer has computed. */
latentkv_status latentkv_paged_cache_cache_prefix(latentkv_paged_cache* cache,
                                                  latentkv_sequence_id id, const int32_t* tokens,
                                                  size_t num_tokens, uint64_t salt);

latentkv_status latentkv_paged_cache_clear_prefixes(latentkv_paged_cache* cache);

/* As the page table's calls of the same names. The cache makes the row copies itself. */
latentkv_status latentkv_paged_cache_fork(latentkv_paged_cache* cache, latentkv_sequence_id parent,
                                          latentkv_sequence_id* child);
latentkv_status latentkv_paged_cache_release(latentkv_paged_cache* cache, latentkv_sequence_id id);
latentkv_status latentkv_paged_cache_get_length(const latentkv_paged_cache* cache,
                                                latentkv_sequence_id id, int32_t* length);
latentkv_status latentkv_paged_cache_truncate(latentkv_paged_cache* cache, latentkv_sequence_id id,
                                              int32_t length);
latentkv_status latentkv_paged_cache_commit_path(latentkv_paged_cache* cache,
                                                 latentkv_sequence_id id, int32_t draft_tokens,
                                                 const int32_t* accepted, size_t num_accepted,
                                                 void* stream);

/** The pages that latentkv_paged_cache_begin_step would take. */
latentkv_status latentkv_paged_cache_get_pages_needed(const latentkv_paged_cache* cache,
                                                      const latentkv_sequence_id* ids,
                                                      const int32_t* tokens, size_t count,
                                                      int64_t* pages);

/** Ends the last step, and gives sequence ids[i] tokens[i] more tokens, both [count]. `drafts` is
 * optional, [the step's tokens]: bit j says whether a token sees its sequence's new token j, and 0
 * means itself and all before it. */
latentkv_status latentkv_paged_cache_begin_step(latentkv_paged_cache* cache,
                                                const latentkv_sequence_id* ids,
                                                const int32_t* tokens, size_t count,
                                                const uint64_t* drafts, void* stream);

/** Fills in `args` for one module in the open step, and zeroes the fields that are the engine's to
 * set. What it points to is the cache's, until the next call of latentkv_paged_cache_begin_step. */
latentkv_status latentkv_paged_cache_get_step(latentkv_paged_cache* cache, int32_t attention,
                                              latentkv_layer_args* args);

/** Takes back the open step's tokens, whichever layers have run. */
latentkv_status latentkv_paged_cache_abandon_step(latentkv_paged_cache* cache);

/** A sequence's rows in host memory, apart from any cache. */
typedef struct latentkv_saved_sequence latentkv_saved_sequence;

latentkv_status latentkv_paged_cache_export(latentkv_paged_cache* cache, latentkv_sequence_id id,
                                            void* stream, latentkv_saved_sequence** saved);

/** Adds a sequence that a cache with the same rows exported. If `tokens`, the ids of its first
 * tokens, begin with a cached prefix, it shares those pages. `tokens` may be empty. */
latentkv_status latentkv_paged_cache_import(latentkv_paged_cache* cache,
                                            const latentkv_saved_sequence* saved,
                                            const int32_t* tokens, size_t num_tokens, uint64_t salt,
                                            void* stream, latentkv_sequence_id* id);

void latentkv_saved_sequence_destroy(latentkv_saved_sequence* saved);

/** As a safetensors file. These four are unsupported in a build without the readers. */
latentkv_status latentkv_saved_sequence_write(const latentkv_saved_sequence* saved,
                                              const char* path);
latentkv_status latentkv_saved_sequence_read(const char* path, latentkv_saved_sequence** saved);

/** That file's bytes, in a new buffer of host memory. */
latentkv_status latentkv_saved_sequence_encode(const latentkv_saved_sequence* saved,
                                               latentkv_buffer** buffer, size_t* bytes);
latentkv_status latentkv_saved_sequence_decode(const void* data, size_t bytes,
                                               latentkv_saved_sequence** saved);

#ifdef __GNUC__
#pragma GCC visibility pop
#endif
#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*,readability-identifier-naming) */

#endif /* LATENTKV_LATENTKV_H */
