// The CPU forms of the ops in kernels/decode.py and kernels/paged.py, which check shapes and types before these run.
// Values are checked here, before any thread starts and before anything is written.
#include <cstdio>
#include <stdexcept>

#include "softmax.h"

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

// Calls `attend(row, kv_head, first_head, heads)` until every head of every row is done, on all threads.
// Heads that share keys go together, at most `together` of them, unless that would leave threads idle.
template <class Attend>
void for_heads(int64_t rows, int64_t heads, int64_t kv_heads, int64_t together, int64_t work, int64_t threads, Attend attend) {
  if (rows * heads == 0) return;
  if (work < WORK_FOR_THREADS) threads = 1;
  int64_t group = heads / kv_heads;
  together = rows * kv_heads < threads ? 1 : std::min(together, group);
  int64_t parts = (group + together - 1) / together, tasks = rows * kv_heads * parts;
  auto run = [&](int64_t task) {
    int64_t first = task % parts * together, kv_head = task / parts % kv_heads;
    attend(task / parts / kv_heads, kv_head, kv_head * group + first, std::min(together, group - first));
  };
  if (threads == 1) {
    for (int64_t task = 0; task < tasks; task++) run(task);
    return;
  }
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (int64_t task = 0; task < tasks; task++) run(task);
}

struct Range {
  int64_t begin, end;
};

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
void attend_to_pages(const PagedAttention& args, int64_t row, int64_t kv_head, int64_t head, int64_t heads) {
  const View &q = args.q, &k = args.k_cache, &v = args.v_cache;
  Softmax<T> softmax(q.at<T>(row, head), q.stride[1], heads, q.size[2], q.size[2], args.scale);
  int64_t request = request_of(args, row), block_size = k.size[1];
  Range keys = request < args.seq_lens.size[0] ? visible_keys(args, request, row) : Range{0, 0};
  for (int64_t key = keys.begin; key < keys.end;) {
    int64_t block = args.block_table.integer(request, key / block_size);
    for (int64_t slot = key % block_size; slot < block_size && key < keys.end; slot++, key++)
      softmax.add(k.at<T>(block, slot, kv_head), v.at<T>(block, slot, kv_head));
  }
  softmax.finish(args.out.at<T>(row, head), args.out.stride[1], args.lse.data ? args.lse.at<float>(row, head) : nullptr);
}

template <class T>
void attend_to_slots(const DecodeAttention& args, int64_t end, int64_t row, int64_t kv_head, int64_t head, int64_t heads) {
  const View &q = args.q, &k = args.k, &v = args.v, &mask = args.mask;
  Softmax<T> softmax(q.at<T>(row, head), q.stride[1], heads, q.size[3], v.size[3], args.scale);
  const uint8_t* visible = mask.at<uint8_t>(mask.size[0] > 1 ? row : 0, mask.size[1] > 1 ? head : 0);
  const T *keys = k.at<T>(row, kv_head), *values = v.at<T>(row, kv_head);
  for (int64_t key = 0; key < end; key++)
    if (visible[key * mask.stride[3]]) softmax.add(keys + key * k.stride[2], values + key * v.stride[2]);
  softmax.finish(args.out.at<T>(row, head), args.out.stride[1], nullptr);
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
  int64_t end = std::min(args->extent.integer(0), args->k.size[2]), work = q.size[0] * q.size[1] * q.size[3] * end;
  int64_t together = args->mask.size[1] > 1 ? 1 : MAX_GROUP;
  with_type(q.dtype, [&](auto type) {
    for_heads(q.size[0], q.size[1], args->k.size[1], together, work, args->threads,
              [&](auto... task) { attend_to_slots<decltype(type)>(*args, end, task...); });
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
  int64_t work = check_requests(*args) * q.size[1] * q.size[2];
  with_type(q.dtype, [&](auto type) {
    for_heads(q.size[0], q.size[1], args->k_cache.size[2], MAX_GROUP, work, args->threads,
              [&](auto... task) { attend_to_pages<decltype(type)>(*args, task...); });
  });
}
