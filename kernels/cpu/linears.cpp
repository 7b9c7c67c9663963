// Several linear layers of one input, as one set of tasks. Their weights have one form, and all sums are float32.
#include "few_rows.h"
#include "many_rows.h"
#include "team.h"

struct Linears {
  int64_t threads, count;
  View x;         // [rows, width]
  Layer each[3];  // `count` of them: MOST_WEIGHTS in kernels/linears.py
};

namespace {

// Calls `multiply(layer, task)` for each task of each layer.
template <class Multiply>
void for_layers(const Linears& args, int64_t threads, int64_t (*tasks_of)(const Layer&), Multiply multiply) {
  int64_t tasks = 0;
  for (int64_t index = 0; index < args.count; index++) tasks += tasks_of(args.each[index]);
  for_each_task(threads, tasks, [&](int64_t task) {
    const Layer* layer = args.each;
    for (; task >= tasks_of(*layer); layer++) task -= tasks_of(*layer);
    multiply(*layer, task);
  });
}

// What depends on the weights' form.
struct Form {
  bool is_interleaved = false;
  int64_t (*tasks_for_few)(const Layer&) = many_rows::tasks_of;
  void (*multiply_few)(const Pair*, const Layer&, int64_t) = few_rows::multiply_packed;
  void (*multiply_many)(const many_rows::Block&, const Layer&, int64_t) = many_rows::multiply<Row<float>, many_rows::widen_packed>;

  template <class Row>
  static Form of(Row) {
    return {Row::IS_INTERLEAVED, few_rows::tasks_of, few_rows::multiply<Row>, many_rows::multiply<Row, many_rows::widen<Row>>};
  }
};

void multiply(const Linears* args, const Form& form) {
  const View& x = args->x;
  int64_t rows = x.size[0], outputs = 0;
  for (int64_t index = 0; index < args->count; index++) outputs += args->each[index].out.size[1];
  int64_t threads = threads_for(rows * x.size[1] * outputs, args->threads);
  if (0 < rows && rows <= few_rows::MOST_ROWS) {
    const Pair* pairs = few_rows::arrange(x, form.is_interleaved);
    return for_layers(*args, threads, form.tasks_for_few, [&](const Layer& layer, int64_t task) { form.multiply_few(pairs, layer, task); });
  }
  using many_rows::TILE_ROWS;
  int64_t block_rows = blocks(rows, std::max<int64_t>(blocks(rows, many_rows::BLOCK_ROWS), 1) * TILE_ROWS) * TILE_ROWS;
  for (int64_t first = 0; first < rows; first += block_rows) {
    many_rows::Block block{nullptr, first, std::min(block_rows, rows - first), x.size[1]};
    block.tiles = scratch<Floats, many_rows::Block>(block_rows / LANES * block.room());
    for_each_task(threads, blocks(block.rows, LANES), [&](int64_t vector) { block.fill(x, vector, form.is_interleaved); });
    for_layers(*args, threads, many_rows::tasks_of, [&](const Layer& layer, int64_t task) { form.multiply_many(block, layer, task); });
  }
}

}  // namespace

extern "C" void linears(const Linears* args) {
  if constexpr (TwinRow::IS_NATIVE) {
    Linears twins{args->threads, args->count, args->x};
    bool are_paired = pair_up(twins.x);
    for (int64_t index = 0; index < args->count; index++) are_paired &= pair_up((twins.each[index] = args->each[index]).weight);
    if (are_paired) return multiply(&twins, Form::of(TwinRow{}));
  }
  if (args->each[0].weight.dtype == UINT8) return multiply(args, Form{});
  with_row_type(args->each[0], [&](auto row) { multiply(args, Form::of(row)); });
}

extern "C" int64_t vector_lanes() { return LANES; }
