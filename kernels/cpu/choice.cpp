// The greedy choice of each row's next token. kernels/choice.py has the same in PyTorch.
#include <cmath>

#include "vectors.h"

struct Choice {
  View report, logits, tokens, positions, unfinished, eos, pad, too_short;
};

namespace {

bool is_eos(const View& eos, int64_t token) {
  for (int64_t index = 0; index < eos.size[0]; index++)
    if (eos.integer(index) == token) return true;
  return false;
}

// As argmax: the first of the largest, or the first NaN.
template <class T>
int64_t best_token(const T* logits, int64_t count, const View* forbidden) {
  float best = -INFINITY;
  int64_t token = 0;
  for (int64_t first = 0; first < count; first += LANES) {
    Floats values = load(logits + first, count - first);
    if (sum(values <= best ? Floats{} : Floats{} + 1) == 0) continue;
    for (int64_t lane = 0; lane < LANES && first + lane < count; lane++) {
      if (values[lane] <= best || (forbidden && is_eos(*forbidden, first + lane))) continue;
      best = values[lane];
      token = first + lane;
      if (std::isnan(best)) return token;
    }
  }
  return token;
}

}  // namespace

extern "C" void choose_greedily(const Choice* args) {
  auto& [report, logits, tokens, positions, unfinished, eos, pad, too_short] = *args;
  int64_t rows = logits.size[0];
  const View* forbidden = (*too_short.at<int64_t>(0))-- > 0 ? &eos : nullptr;
  bool has_ended = true;
  for (int64_t row = 0; row < rows; row++) has_ended &= !*unfinished.at<bool>(row);
  for (int64_t row = 0; row < rows; row++) {
    bool& goes_on = *unfinished.at<bool>(row);
    int64_t token = pad.integer(0);
    if (goes_on || has_ended) {
      const View& scores = logits;
      with_type(scores.dtype, [&](auto type) { token = best_token(scores.at<decltype(type)>(row), scores.size[1], forbidden); });
    }
    goes_on &= !is_eos(eos, token);
    *tokens.at<int64_t>(row) = *report.at<int64_t>(0, row) = token;
    *report.at<int64_t>(1, row) = goes_on;
  }
  for (int64_t index = 0; positions.data && index < positions.size[0]; index++) ++*positions.at<int64_t>(index);
}
