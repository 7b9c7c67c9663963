// The CPU forms of the ops in kernels/decode.py and kernels/paged.py, which check shapes and types before these run.
// Values are checked here, before any thread starts and before anything is written.
#include <cstdio>
#include <stdexcept>

#include "softmax.h"
#include "team.h"

struct MaskExtent {
  View extent, mask;
  int64_t block;
};

struct DecodeAttention {
  int64_t threads;
  View out, q, k, v, mask, extent;
  double scale;
};

struct WriteKV {
  View k, v, k_cache, v_cache, slots;
};

struct PagedAttention {
  int64_t threads;
  View out, lse, q, k_cache, v_cache, block_table, query_start_loc, seq_lens, local_lens;
  double scale;
  int64_t window, dcp_rank, dcp_size, interleave;  // a window of 0 is none
};

namespace {

template <class Error>
[[noreturn]] void fail(const char* format, long long first, long long second) {
  char message[256];
  std::snprintf(message, sizeof message, format, first, second);
  throw Error(message);
}

struct Range {
  int64_t begin, end;
};

// Some heads of one row that share their keys, and one of `splits` equal parts of those keys.
struct Task {
  int64_t row, kv_head, head, split, splits;

  Range part_of(Range keys) const {
    int64_t length = std::max<int64_t>(keys.end - keys.begin, 0);
    return {keys.begin + length * split / splits, keys.begin + length * (split + 1) / splits};
  }
};

struct Attention {
  const View &out, &lse, &q;  // each starts with [rows, heads]
  int64_t kv_heads, key_size, value_size;
  int64_t together;  // the most heads in a task
  int64_t pairs;     // of a row and a key
  int64_t threads;
  float scale;
};

constexpr int TASKS_FOR_A_THREAD = 4, LEAST_KEYS_IN_A_SPLIT = 128;

// `outs` [splits, value_size] and `lses` [splits], each `stride` heads apart, become one head's result.
template <class T>
void merge_splits(const float* outs, const float* lses, int64_t splits, int64_t stride, int64_t size, T* out, float* lse) {
  float peak = -FLT_MAX, total = 0;
  Floats merged[MAX_HEAD_SIZE / LANES] = {};
  for (int64_t split = 0; split < splits; split++) peak = std::max(peak, lses[split * stride]);
  for (int64_t split = 0; split < splits; split++) {
    float weight = std::exp(lses[split * stride] - peak);
    total += weight;
    for (int64_t i = 0; i < size; i += LANES) merged[i / LANES] += weight * load(outs + split * stride * size + i, size - i);
  }
  for (int64_t i = 0; i < size; i += LANES) store(out + i, merged[i / LANES] * (total == 0 ? 0 : 1 / total), size - i);
  if (lse) *lse = peak + std::log(total);
}

// `add_keys(softmax, task)` gives a task its keys. They are split only where there are too few heads for the threads.
template <class T, class AddKeys>
void attend(const Attention& args, AddKeys add_keys) {
  const View &q = args.q, &out = args.out;
  int64_t rows = q.size[0], heads = q.size[1], size = args.value_size;
  if (rows * heads == 0) return;
  int64_t threads = threads_for(args.pairs * heads * args.key_size, args.threads);
  int64_t group = heads / args.kv_heads, parts = blocks(group, args.together), tasks = rows * args.kv_heads * parts;
  int64_t splits = threads == 1 ? 1 : blocks(TASKS_FOR_A_THREAD * threads, tasks);
  splits = std::max<int64_t>(std::min(splits, args.pairs / rows / LEAST_KEYS_IN_A_SPLIT), 1);
  float* lses = splits > 1 ? scratch<float, Task>(splits * rows * heads * (1 + size)) : nullptr;
  float* outs = lses ? lses + splits * rows * heads : nullptr;
  auto lse_at = [&](int64_t row, int64_t head) { return args.lse.data ? args.lse.at<float>(row, head) : nullptr; };
  for_each_task(threads, tasks * splits, [&](int64_t number) {
    int64_t whole = number / splits, first = whole % parts * args.together, kv_head = whole / parts % args.kv_heads;
    Task task{whole / parts / args.kv_heads, kv_head, kv_head * group + first, number % splits, splits};
    Softmax<T> softmax(q.at<T>(task.row, task.head), q.stride[1], std::min(args.together, group - first), args.key_size, size, args.scale);
    add_keys(softmax, task);
    if (splits == 1) return softmax.finish(out.at<T>(task.row, task.head), out.stride[1], lse_at(task.row, task.head));
    int64_t place = (task.split * rows + task.row) * heads + task.head;
    softmax.finish(outs + place * size, size, lses + place);
  });
  for (int64_t place = 0; splits > 1 && place < rows * heads; place++) {
    int64_t row = place / heads, head = place % heads;
    merge_splits(outs + place * size, lses + place, splits, rows * heads, size, out.at<T>(row, head), lse_at(row, head));
  }
}

// How many of the first `length` positions this rank holds.
int64_t local_length(const PagedAttention& args, int64_t length) {
  int64_t round = args.interleave * args.dcp_size;
  return length / round * args.interleave + std::clamp<int64_t>(length % round - args.dcp_rank * args.interleave, 0, args.interleave);
}

// The keys of this rank's shard that a row of a request sees.
Range visible_keys(const PagedAttention& args, int64_t request, int64_t row) {
  int64_t length = args.seq_lens.integer(request), later_rows = args.query_start_loc.integer(request + 1) - 1 - row;
  int64_t seen = std::max<int64_t>(length - later_rows, 0), end = local_length(args, seen);
  if (args.local_lens.data) end = std::min(end, args.local_lens.integer(request));
  return {args.window ? local_length(args, std::max<int64_t>(seen - args.window, 0)) : 0, end};
}

// Returns the number of pairs of a row and a key, or a little more.
int64_t check_requests(const PagedAttention& args) {
  int64_t requests = args.seq_lens.size[0], block_size = args.k_cache.size[1], pairs = 0;
  for (int64_t request = 0, before = 0; request <= requests; request++) {
    int64_t start = args.query_start_loc.integer(request);
    if (start < before || start > (request ? args.q.size[0] : 0))
      fail<std::invalid_argument>("query_start_loc must rise from 0 to at most the %lld rows of q, but holds %lld", args.q.size[0], start);
    before = start;
  }
  for (int64_t request = 0; request < requests; request++) {
    int64_t start = args.query_start_loc.integer(request), stop = args.query_start_loc.integer(request + 1);
    if (start == stop) continue;
    int64_t begin = visible_keys(args, request, start).begin, end = visible_keys(args, request, stop - 1).end;
    if (begin >= end) continue;
    if (int64_t room = args.block_table.size[1] * block_size; end > room)
      fail<std::invalid_argument>("block_table has room for %lld keys, but a request has %lld", room, end);
    for (int64_t column = begin / block_size; column * block_size < end; column++)
      if (int64_t block = args.block_table.integer(request, column); block < 0 || block >= args.k_cache.size[0])
        fail<std::out_of_range>("block_table names block %lld of a cache that has %lld", block, args.k_cache.size[0]);
    pairs += (stop - start) * (end - begin);
  }
  return pairs;
}

// The request that owns a row, or the number of requests if none does.
int64_t request_of(const PagedAttention& args, int64_t row) {
  int64_t low = 0, high = args.seq_lens.size[0];
  while (low < high) {
    int64_t middle = (low + high) / 2;
    if (args.query_start_loc.integer(middle + 1) <= row) low = middle + 1;
    else high = middle;
  }
  return low;
}

template <class T>
void add_pages(const PagedAttention& args, Softmax<T>& softmax, const Task& task) {
  const View &k = args.k_cache, &v = args.v_cache;
  int64_t request = request_of(args, task.row), block_size = k.size[1];
  Range keys = task.part_of(request < args.seq_lens.size[0] ? visible_keys(args, request, task.row) : Range{0, 0});
  for (int64_t key = keys.begin; key < keys.end;) {
    int64_t block = args.block_table.integer(request, key / block_size);
    for (int64_t slot = key % block_size; slot < block_size && key < keys.end; slot++, key++)
      softmax.add(k.at<T>(block, slot, task.kv_head), v.at<T>(block, slot, task.kv_head));
  }
}

template <class T>
void add_slots(const DecodeAttention& args, int64_t end, Softmax<T>& softmax, const Task& task) {
  const View &k = args.k, &v = args.v, &mask = args.mask;
  const uint8_t* visible = mask.at<uint8_t>(mask.size[0] > 1 ? task.row : 0, mask.size[1] > 1 ? task.head : 0);
  const T *keys = k.at<T>(task.row, task.kv_head), *values = v.at<T>(task.row, task.kv_head);
  int64_t mask_stride = mask.stride[3], key_stride = k.stride[2], value_stride = v.stride[2];
  for (auto [key, stop] = task.part_of({0, end}); key < stop; key++)
    if (visible[key * mask_stride]) softmax.add(keys + key * key_stride, values + key * value_stride);
}

}  // namespace

extern "C" void mask_extent(const MaskExtent* args) {
  const View& mask = args->mask;
  int64_t last = 0;
  for (int64_t row = 0; row < mask.size[0]; row++)
    for (int64_t head = 0; head < mask.size[1]; head++)
      for (int64_t key = mask.size[3] - 1; key > last; key--)
        if (*mask.at<uint8_t>(row, head, 0, key)) last = key;
  *args->extent.at<int32_t>(0) = (last / args->block + 1) * args->block;
}

extern "C" void decode_attention(const DecodeAttention* args) {
  const View& q = args->q;
  const View no_lse{};
  int64_t end = std::min(args->extent.integer(0), args->k.size[2]), together = args->mask.size[1] > 1 ? 1 : MAX_GROUP;
  Attention attention{args->out, no_lse, q, args->k.size[1], q.size[3], args->v.size[3], together, q.size[0] * end, args->threads, float(args->scale)};
  with_type(q.dtype, [&](auto type) {
    attend<decltype(type)>(attention, [&](auto& softmax, const Task& task) { add_slots(*args, end, softmax, task); });
  });
}

extern "C" void write_kv(const WriteKV* args) {
  int64_t tokens = args->slots.size[0], block_size = args->k_cache.size[1], room = args->k_cache.size[0] * block_size;
  for (int64_t token = 0; token < tokens; token++)
    if (int64_t slot = args->slots.integer(token); slot >= room)
      fail<std::invalid_argument>("slots holds %lld, but the cache has %lld slots", slot, room);
  with_type(args->k.dtype, [&](auto type) {
    using T = decltype(type);
    for (int64_t token = 0; token < tokens; token++) {
      int64_t slot = args->slots.integer(token), bytes = args->k.size[2] * sizeof(T);
      for (int64_t head = 0; slot >= 0 && head < args->k.size[1]; head++) {
        std::memmove(args->k_cache.at<T>(slot / block_size, slot % block_size, head), args->k.at<T>(token, head), bytes);
        std::memmove(args->v_cache.at<T>(slot / block_size, slot % block_size, head), args->v.at<T>(token, head), bytes);
      }
    }
  });
}

extern "C" void paged_attention(const PagedAttention* args) {
  const View& q = args->q;
  int64_t size = q.size[2], pairs = check_requests(*args);
  Attention attention{args->out, args->lse, q, args->k_cache.size[2], size, size, MAX_GROUP, pairs, args->threads, float(args->scale)};
  with_type(q.dtype, [&](auto type) {
    attend<decltype(type)>(attention, [&](auto& softmax, const Task& task) { add_pages(*args, softmax, task); });
  });
}
