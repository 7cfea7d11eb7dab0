/* One decode step of DeepSeek-V3's attention through the C interface, checked against plain loops.
 * Two sequences of different lengths share a paged bf16 cache. The same code runs on a GPU, since
 * every array goes through the back end's memory.
 *
 * Usage: c_decode [cpu | reference | cuda | hip] */
#include <latentkv/latentkv.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* NOLINTBEGIN(readability-identifier-naming): C spells constants in capitals. */
enum {
  HEADS = 16,
  LATENT = 512,
  ROPE = 64,
  ROW = LATENT + ROPE,
  PAGE_SIZE = 64,
  PAGES = 4,
  SEQUENCES = 2,
  FIRST_LENGTH = 100,
  SECOND_LENGTH = 37,
  TOKENS = FIRST_LENGTH + SECOND_LENGTH,
  MAX_BUFFERS = 16
};
/* NOLINTEND(readability-identifier-naming) */

static const int32_t lengths[SEQUENCES] = {FIRST_LENGTH, SECOND_LENGTH};

/* Stand-ins for an engine's projected tokens. A row is the latent part, then the rope part. */
static float keys[TOKENS][ROW];
static float queries[SEQUENCES][HEADS][ROW];
static float outputs[SEQUENCES][HEADS][LATENT];

/* The back end, and the blocks of its memory that are to be freed at the end. */
typedef struct Device {
  latentkv_backend* backend;
  latentkv_buffer* buffers[MAX_BUFFERS];
  int num_buffers;
} Device;

static void check(latentkv_status status) {
  if (status == LATENTKV_OK) return;
  fprintf(stderr, "%s\n", latentkv_last_error());
  exit(1);
}

static latentkv_backend* open_backend(const char* name) {
  latentkv_backend* backend = NULL;
  if (strcmp(name, "cpu") == 0) check(latentkv_backend_create_cpu(NULL, &backend));
  if (strcmp(name, "reference") == 0) check(latentkv_backend_create_reference(&backend));
  if (strcmp(name, "cuda") == 0) check(latentkv_backend_create_cuda(0, &backend));
  if (strcmp(name, "hip") == 0) check(latentkv_backend_create_hip(0, &backend));
  return backend;
}

static void* allocate(Device* device, size_t bytes) {
  latentkv_buffer** buffer = &device->buffers[device->num_buffers++];
  check(latentkv_buffer_create(device->backend, bytes, buffer));
  return latentkv_buffer_data(*buffer);
}

static const void* upload(Device* device, const void* host, size_t bytes) {
  void* copy = allocate(device, bytes);
  check(latentkv_upload(device->backend, host, copy, bytes, NULL));
  return copy;
}

/* A multiple of 1/64 in [-2, 2), which bf16 stores exactly. */
static float next_value(void) {
  static uint32_t state = 1;
  state = state * 1664525U + 1013904223U;
  return (float)((int)(state >> 24) - 128) / 64;
}

static void draw_inputs(void) {
  for (int column = 0; column < ROW; ++column) {
    for (int token = 0; token < TOKENS; ++token) {
      keys[token][column] = next_value();
    }
    for (int row = 0; row < SEQUENCES * HEADS; ++row) {
      queries[row / HEADS][row % HEADS][column] = next_value();
    }
  }
}

/* One of eight tensor-parallel ranks. The config derives the softmax scale, YaRN included. */
static latentkv_shape model_shape(void) {
  const latentkv_rope_fields rope = {.struct_size = sizeof rope,
                                     .scaling = LATENTKV_SCALING_YARN,
                                     .factor = 40,
                                     .original_max_position_embeddings = 4096,
                                     .mscale_all_dim = 1};
  const latentkv_config_fields fields = {.struct_size = sizeof fields,
                                         .num_layers = 61,
                                         .hidden_size = 7168,
                                         .num_heads = HEADS,
                                         .q_lora_rank = 1536,
                                         .kv_lora_rank = LATENT,
                                         .qk_nope_head_dim = 128,
                                         .qk_rope_head_dim = ROPE,
                                         .v_head_dim = 128,
                                         .rope = &rope};
  latentkv_config* config = NULL;
  latentkv_shape shape = {.struct_size = sizeof shape};
  check(latentkv_config_create(&fields, &config));
  check(latentkv_config_get_shape(config, 0, &shape));
  latentkv_config_destroy(config);
  return shape;
}

static latentkv_cache_view make_cache(Device* device, const latentkv_shape* shape) {
  latentkv_row_sizes sizes = {.struct_size = sizeof sizes};
  latentkv_cache_view cache = {.struct_size = sizeof cache};
  check(latentkv_shape_get_row_sizes(shape, LATENTKV_CACHE_BF16, &sizes));
  const size_t bytes = (size_t)sizes.row_bytes * PAGE_SIZE * PAGES;
  check(latentkv_cache_view_packed(shape, LATENTKV_CACHE_BF16, PAGE_SIZE, allocate(device, bytes),
                                   bytes, &cache));
  return cache;
}

/* Caches `keys`, and returns a batch in the back end's memory with one query for each sequence. */
static latentkv_batch fill_cache(Device* device, const latentkv_cache_view* cache) {
  latentkv_page_table* table = NULL;
  latentkv_sequence_id ids[SEQUENCES];
  latentkv_slot_changes changes = {.struct_size = sizeof changes};
  check(latentkv_page_table_create(cache->num_pages, cache->page_size, &table));
  for (int sequence = 0; sequence < SEQUENCES; ++sequence) {
    check(latentkv_page_table_add_sequence(table, &ids[sequence]));
  }
  check(latentkv_page_table_append(table, ids, lengths, SEQUENCES, &changes));

  const float* rows = upload(device, keys, sizeof keys);
  const latentkv_write_args write = {
      .struct_size = sizeof write,
      .tokens = changes.num_slots,
      .slots = upload(device, changes.slots, changes.num_slots * sizeof(int64_t)),
      .key = latentkv_dense_input(rows, LATENTKV_DTYPE_F32, 1, ROW),
      .rope = latentkv_dense_input(rows + LATENT, LATENTKV_DTYPE_F32, 1, ROW)};
  check(latentkv_write_cache(device->backend, cache, &write, NULL));

  const int32_t query_tokens[SEQUENCES] = {1, 1};
  const size_t offsets_bytes = (SEQUENCES + 1) * sizeof(int32_t);
  latentkv_batch batch = {.struct_size = sizeof batch};
  check(latentkv_page_table_get_batch(table, ids, query_tokens, SEQUENCES, &batch));
  batch.query_offsets = upload(device, batch.query_offsets, offsets_bytes);
  batch.kv_lengths = upload(device, batch.kv_lengths, SEQUENCES * sizeof(int32_t));
  batch.pages = upload(device, batch.pages, batch.num_page_entries * sizeof(int32_t));
  batch.page_offsets = upload(device, batch.page_offsets, offsets_bytes);
  latentkv_page_table_destroy(table);
  return batch;
}

/* Attends with `queries`, into `outputs`. */
static void decode(Device* device, const latentkv_shape* shape, const latentkv_cache_view* cache,
                   const latentkv_batch* batch) {
  const latentkv_plan_options options = {.struct_size = sizeof options,
                                         .cache_format = cache->format,
                                         .max_sequences = SEQUENCES,
                                         .max_query_tokens = SEQUENCES};
  latentkv_plan* plan = NULL;
  latentkv_plan_info info = {.struct_size = sizeof info};
  check(latentkv_plan_create(device->backend, shape, &options, &plan));
  check(latentkv_plan_get_info(plan, &info));
  printf("kernel %s\n", info.kernel_name);

  const float* rows = upload(device, queries, sizeof queries);
  void* result = allocate(device, sizeof outputs);
  void* workspace = allocate(device, info.workspace_bytes);
  const latentkv_attention_args args = {
      .struct_size = sizeof args,
      .batch = batch,
      .query = latentkv_dense_input(rows, LATENTKV_DTYPE_F32, HEADS, ROW),
      .query_rope = latentkv_dense_input(rows + LATENT, LATENTKV_DTYPE_F32, HEADS, ROW),
      .output = latentkv_dense_output(result, LATENTKV_DTYPE_F32, HEADS, LATENT)};
  check(latentkv_plan_attend(plan, cache, &args, workspace, info.workspace_bytes, NULL));
  check(latentkv_download(device->backend, result, outputs, sizeof outputs, NULL));
  latentkv_plan_destroy(plan);
}

/* Attention by its definition, for one query over `count` keys from `first`. */
static void attend_plainly(const float* query, int first, int count, double* output) {
  const double yarn = 1 + 0.1 * log(40);
  const double scale = yarn * yarn / sqrt(128 + ROPE);
  double total = 0;
  for (int token = first; token < first + count; ++token) {
    double logit = 0;
    for (int column = 0; column < ROW; ++column) {
      logit += (double)query[column] * keys[token][column];
    }
    const double weight = exp(scale * logit);
    total += weight;
    for (int column = 0; column < LATENT; ++column) {
      output[column] += weight * keys[token][column];
    }
  }
  for (int column = 0; column < LATENT; ++column) {
    output[column] /= total;
  }
}

/* The relative L2 error of `outputs`. */
static double output_error(void) {
  double error = 0;
  double size = 0;
  int first = 0;
  for (int sequence = 0; sequence < SEQUENCES; ++sequence) {
    for (int head = 0; head < HEADS; ++head) {
      double expected[LATENT] = {0};
      attend_plainly(queries[sequence][head], first, lengths[sequence], expected);
      for (int column = 0; column < LATENT; ++column) {
        error += pow(outputs[sequence][head][column] - expected[column], 2);
        size += pow(expected[column], 2);
      }
    }
    first += lengths[sequence];
  }
  return sqrt(error / size);
}

int main(int argc, char** argv) {
  Device device = {.backend = argc > 2 ? NULL : open_backend(argc == 2 ? argv[1] : "cpu")};
  if (device.backend == NULL) {
    fputs("usage: c_decode [cpu | reference | cuda | hip]\n", stderr);
    return 2;
  }
  latentkv_backend_info info = {.struct_size = sizeof info};
  check(latentkv_backend_get_info(device.backend, &info));

  draw_inputs();
  const latentkv_shape shape = model_shape();
  const latentkv_cache_view cache = make_cache(&device, &shape);
  const latentkv_batch batch = fill_cache(&device, &cache);
  decode(&device, &shape, &cache, &batch);

  const double error = output_error();
  const double bound = info.is_device ? 1e-2 : 1e-5; /* A GPU computes in bf16. */
  printf("relative error %.1e, bound %.0e\n", error, bound);

  while (device.num_buffers > 0) {
    latentkv_buffer_destroy(device.buffers[--device.num_buffers]);
  }
  latentkv_backend_destroy(device.backend);
  return error <= bound ? 0 : 1;
}
