// Attention of many queries, as in a prompt. Both products are those of many_rows.h, with the queries along the
// vectors, so the softmax needs no sum across a vector. Keys that no query of a tile sees are skipped.
#include <cfloat>
#include <cmath>
#include <new>

#include "many_rows.h"
#include "softmax.h"
#include "team.h"

struct PromptAttention {
  int64_t threads;
  View out, q, k, v;  // [batch, heads, tokens, size], where k and v have the same heads
  View mask;          // bool [batch, heads, queries, keys], or absent
  int64_t is_causal;
  double scale;
};

namespace prompt {

using many_rows::PANEL, many_rows::TILE_OUTPUTS, many_rows::TILE_ROWS, many_rows::TILE_VECTORS;
using Totals = Floats[TILE_VECTORS * PANEL];  // [vector][key], or [vector][element of a value]

template <class T>
View head_of(const View& all, int64_t batch, int64_t head) {
  return {all.at<T>(batch, head), all.dtype, {all.size[2], all.size[3]}, {all.stride[2], 1}};
}

// Two vectors, rounded to bfloat16, as TwinRow multiplies them.
INLINE Floats twins(Floats first, Floats second) { return (Floats)(((Words)first + 0x8000) >> 16 | (((Words)second + 0x8000) & 0xffff0000u)); }

// Some queries of one head, which take their keys in blocks of PANEL.
template <class T, bool HAS_TWINS>
class Tile {
 public:
  Tile(const PromptAttention& args, int64_t batch, int64_t head, int64_t first_row)
      : args_(args), first_row_(first_row), rows_(std::min<int64_t>(TILE_ROWS, args.q.size[2] - first_row)) {
    int64_t kv_head = head / (args.q.size[1] / args.k.size[1]);
    View q = head_of<T>(args.q, batch, head);
    k_ = head_of<T>(args.k, batch, kv_head), v_ = head_of<T>(args.v, batch, kv_head);
    out_ = head_of<T>(args.out, batch, head), mask_ = head_of<int8_t>(args.mask, batch, head);
    if (HAS_TWINS) pair_up(q), pair_up(k_);
    for (int vector = 0; vector < vectors(); vector++) {
      many_rows::Block{queries_, first_row, rows_, q.size[1]}.fill(q, vector, false);
      peak_[vector] = Floats{} - FLT_MAX, total_[vector] = Floats{};
    }
    std::memset(sums_, 0, blocks(v_.size[1], PANEL) * sizeof(Totals));
  }

  void attend() {
    int64_t end = args_.is_causal ? std::min(k_.size[0], first_row_ + rows_) : k_.size[0];
    for (int64_t first = 0; first < end; first += PANEL) add_block(first, std::min<int64_t>(PANEL, end - first));
    for (int vector = 0; vector < vectors(); vector++) finish(vector);
  }

 private:
  using Key = std::conditional_t<HAS_TWINS, float, T>;
  using Product = std::conditional_t<HAS_TWINS, TwinRow, Row<float>>;
  static constexpr int TOGETHER = HAS_TWINS ? 2 : 1;  // keys in one product with the values

  int vectors() const { return blocks(rows_, LANES); }

  // Sets a lane to 0 where its query does not see the key. False if none sees any.
  bool find_visible(int64_t first, int64_t count, Floats* visible) const {
    Ints seen = {};
    for (int vector = 0; vector < vectors(); vector++, visible += PANEL) {
      int32_t row = first_row_ + vector * LANES;
      for (int key = 0; mask_.data && key < count; key += LANES) {
        for (int i = 0; i < LANES; i++) visible[key + i] = load(mask_.at<int8_t>(row + i, first + key), row + i < first_row_ + rows_ ? count - key : 0);
        transpose(visible + key);
      }
      for (int key = 0; key < count; key++) {
        if (!mask_.data) visible[key] = lane_numbers() + row >= int32_t(first + key) ? Floats{} + 1 : Floats{};
        seen |= visible[key] != 0;
      }
    }
    return any(seen);
  }

  // Copies the block's keys or values for the products, with zeros up to a whole tile. Returns the distance between two.
  template <class Element, int ROWS>
  int64_t gather(const View& from, int64_t first, int64_t count) {
    int64_t size = from.size[1], stride = blocks(size, LANES);
    Floats* to = block_;
    auto at = [&](int64_t key, int64_t i) { return load(from.at<Element>(first + key, i), key < count ? size - i : 0); };
    for (int64_t key = 0; key < blocks(count, TILE_OUTPUTS) * TILE_OUTPUTS; key += ROWS)
      for (int64_t i = 0; i < size; i += LANES) *to++ = ROWS == 2 ? twins(at(key, i), at(key + 1, i)) : at(key, i);
    return stride * LANES;
  }

  void add_block(int64_t first, int64_t count) {
    Totals scores = {}, visible;
    bool hides = mask_.data || (args_.is_causal && first + count > first_row_);
    if (hides && !find_visible(first, count, visible)) return;
    auto add = many_rows::tile_of<Product>(vectors());
    float* block = reinterpret_cast<float*>(block_);
    const char* nothing = reinterpret_cast<const char*>(block);  // to prefetch
    many_rows::Panel keys{block, gather<Key, 1>(k_, first, count), 1};
    for (int key = 0; key < count; key += TILE_OUTPUTS) add(queries_, block + key * keys.output_stride, keys, k_.size[1], scores + key, nothing, 0);
    for (int vector = 0; vector < vectors(); vector++) {
      for (int i = vector * PANEL; hides && i < vector * PANEL + count; i++) scores[i] = visible[i] != 0 ? scores[i] : Floats{} - INFINITY;
      weigh(vector, count, scores + vector * PANEL);
    }
    many_rows::Panel values{block, 1, gather<T, TOGETHER>(v_, first, count)};
    for (int i = 0; i < v_.size[1]; i += TILE_OUTPUTS)
      add(weights_, block + i, values, blocks(count, TOGETHER), sums_[i / PANEL] + i % PANEL, nothing, 0);
  }

  // Turns scores into weights, and shrinks all that came before them if they hold a new peak.
  INLINE void weigh(int vector, int64_t count, Floats* scores) {
    float scale = args_.scale;
    Floats peaks[2] = {peak_[vector], peak_[vector]}, total = {};
    if (count % 2) scores[count] = Floats{} - INFINITY;
    for (int key = 0; key < count; key += 2) {
      UNROLL for (int i = 0; i < 2; i++) scores[key + i] *= scale, peaks[i] = scores[key + i] > peaks[i] ? scores[key + i] : peaks[i];
    }
    Floats peak = peaks[0] > peaks[1] ? peaks[0] : peaks[1], *to = weights_ + vector;
    for (int key = 0; key < count; key += 2, to += 2 / TOGETHER * TILE_VECTORS) {
      Floats first = exp_of(scores[key] - peak), second = exp_of(scores[key + 1] - peak);
      total += first + second;
      if (HAS_TWINS) *to = twins(first, second);
      else *to = first, to[TILE_VECTORS] = second;
    }
    Floats shrink = exp_of(peak_[vector] - peak);
    for (uint64_t i = 0, size = v_.size[1]; i < size; i++) sums_[i / PANEL][vector * PANEL + i % PANEL] *= shrink;
    total_[vector] = total_[vector] * shrink + total, peak_[vector] = peak;
  }

  // A query that saw no key gets zeros, as in SDPA.
  void finish(int vector) {
    Floats factor = total_[vector] == 0 ? Floats{} : 1 / total_[vector];
    for (int64_t first = 0, size = v_.size[1]; first < size; first += LANES) {
      Floats* square = sums_[first / PANEL] + vector * PANEL + first % PANEL;
      for (int i = 0; i < LANES; i++) square[i] *= factor;
      transpose(square);
      for (int64_t i = 0, row = vector * LANES; i < LANES && row < rows_; i++, row++) store(out_.at<T>(first_row_ + row, first), square[i], size - first);
    }
  }

  const PromptAttention& args_;
  int64_t first_row_, rows_;
  View out_, k_, v_, mask_;
  Floats peak_[TILE_VECTORS], total_[TILE_VECTORS];
  Floats queries_[MAX_HEAD_SIZE * TILE_VECTORS], weights_[PANEL * TILE_VECTORS], block_[PANEL * MAX_HEAD_SIZE / LANES];
  Totals sums_[MAX_HEAD_SIZE / PANEL];
};

// A tile is too large for the stack of some threads.
template <class Tile>
void attend(const PromptAttention& args) {
  const View& q = args.q;
  int64_t heads = q.size[1], tiles = blocks(q.size[2], TILE_ROWS);
  int64_t threads = threads_for(q.size[0] * heads * q.size[2] * q.size[3] * args.k.size[2], args.threads);
  for_each_task(threads, q.size[0] * heads * tiles, [&](int64_t task) {
    (new (scratch<Tile, Tile>(1)) Tile(args, task / tiles / heads, task / tiles % heads, task % tiles * TILE_ROWS))->attend();
  });
}

}  // namespace prompt

// The scale is positive, and there is no mask if it is causal.
extern "C" void prompt_attention(const PromptAttention* args) {
  if constexpr (TwinRow::IS_NATIVE) {
    View q = prompt::head_of<Bfloat16>(args->q, 0, 0), k = prompt::head_of<Bfloat16>(args->k, 0, 0);
    if (pair_up(q) && pair_up(k)) return prompt::attend<prompt::Tile<Bfloat16, true>>(*args);
  }
  with_type(args->q.dtype, [&](auto type) { prompt::attend<prompt::Tile<decltype(type), false>>(*args); });
}
