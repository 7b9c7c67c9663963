// The choice of each row's next token. kernels/choice.py and kernels/sampling.py have the same in PyTorch.
#include <cmath>
#include <functional>

#include "team.h"
#include "vectors.h"

struct Choice {
  View report, logits, tokens, positions, unfinished, eos, pad, too_short;
};

struct ChoiceBySettings {
  Choice choice;
  View seen, noise, settings;
  int64_t threads;
};

namespace {

struct Settings {
  double penalty, temperature, top_k, top_p, min_p;
};

constexpr int64_t UNDECIDED = -1;

struct Candidate {
  float score, weight;
  int64_t token;

  bool operator<(const Candidate& other) const { return score < other.score; }
};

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
    if (!any(~(values <= best))) continue;
    for (int64_t lane = 0; lane < LANES && first + lane < count; lane++) {
      if (values[lane] <= best || (forbidden && is_eos(*forbidden, first + lane))) continue;
      best = values[lane];
      token = first + lane;
      if (std::isnan(best)) return token;
    }
  }
  return token;
}

// Makes the tokens in the report's first row the next input.
void accept(const Choice& args) {
  int64_t rows = args.logits.size[0];
  bool has_ended = true;
  for (int64_t row = 0; row < rows; row++) has_ended &= !*args.unfinished.at<bool>(row);
  for (int64_t row = 0; row < rows; row++) {
    bool& goes_on = *args.unfinished.at<bool>(row);
    int64_t token = goes_on || has_ended ? args.report.integer(0, row) : args.pad.integer(0);
    goes_on &= !is_eos(args.eos, token);
    *args.tokens.at<int64_t>(row) = *args.report.at<int64_t>(0, row) = token;
    *args.report.at<int64_t>(1, row) = goes_on;
  }
  for (int64_t index = 0; args.positions.data && index < args.positions.size[0]; index++) ++*args.positions.at<int64_t>(index);
  --*args.too_short.at<int64_t>(0);
}

// After the penalty, the minimum length and the temperature. The last vector ends with -inf.
const float* scores_of(const ChoiceBySettings& args, const Settings& settings, int64_t row) {
  const Choice& choice = args.choice;
  int64_t count = choice.logits.size[1];
  float *scores = scratch<float, Settings>(count + LANES), penalty = settings.penalty;
  float temperature = settings.temperature ? settings.temperature : 1;
  with_type(choice.logits.dtype, [&](auto type) {
    for (int64_t first = 0; first < count; first += LANES) {
      Floats some = load(choice.logits.at<decltype(type)>(row, first), count - first);
      if (Ints seen = load(args.seen.at<int8_t>(row, first), penalty == 1 ? 0 : count - first) != 0; any(seen))
        some = seen ? (some < 0 ? some * penalty : some / penalty) : some;
      write(scores + first, some / temperature);
    }
  });
  write(scores + count, Floats{} - INFINITY);
  for (int64_t index = 0; choice.too_short.integer(0) > 0 && index < choice.eos.size[0]; index++)
    if (int64_t token = choice.eos.integer(index); 0 <= token && token < count) scores[token] = -INFINITY;
  return scores;
}

float kth_largest(const float* scores, int64_t count, int64_t k) {
  float *best = scratch<float, Candidate>(2 * k + LANES), lowest = -INFINITY;
  int64_t kept = 0;
  auto keep_k = [&] {
    std::nth_element(best, best + k - 1, best + kept, std::greater<>());
    kept = k, lowest = best[k - 1];
  };
  for (int64_t first = 0; first < count; first += LANES) {
    if (!any(load(scores + first) > lowest)) continue;
    for (int lane = 0; lane < LANES; lane++) best[kept] = scores[first + lane], kept += best[kept] > lowest;
    if (kept >= 2 * k) keep_k();
  }
  if (kept >= k) keep_k();
  return lowest;
}

// Moves the lowest candidates to the front, for as long as they and `dropped` have no more than this share of `total`.
// Returns the first that stays. It only selects, and never sorts.
Candidate* drop_lowest(Candidate* begin, Candidate* end, double dropped, double total, float share) {
  while (begin < end) {
    Candidate* middle = begin + (end - begin) / 2;
    std::nth_element(begin, middle, end);
    double weight = dropped;
    for (Candidate* each = begin; each <= middle; each++) weight += each->weight;
    if (float(weight / total) <= share) dropped = weight, begin = middle + 1;
    else end = middle;
  }
  return begin;
}

// torch draws the token with the largest probability over -log(1 - noise).
// UNDECIDED if there are no probabilities, or if the answer depends on where torch's sort leaves equal scores.
int64_t draw(const float* scores, int64_t count, const Settings& settings, const double* noise) {
  int64_t token = best_token(scores, count, nullptr);
  if (settings.temperature == 0) return token;
  float peak = scores[token];
  if (!std::isfinite(peak)) return UNDECIDED;
  float lowest = 0 < settings.top_k && settings.top_k < count ? kth_largest(scores, count, settings.top_k) : -INFINITY;
  // All the weights below the second of these have less than top-p's share together.
  float least = std::max({settings.min_p, (1 - settings.top_p) / count, 1e-37});
  Candidate *begin = scratch<Candidate, Candidate>(count), *end = begin;
  double total = 0, dropped = 0;
  for (int64_t first = 0; first < count; first += LANES) {
    Floats some = load(scores + first);
    if (!any(some >= lowest)) continue;
    Floats weights = some >= lowest ? exp_of(some - peak) : Floats{};
    dropped += sum(weights < least ? weights : Floats{});
    if (!any(weights >= least)) continue;
    for (int lane = 0; lane < LANES; lane++)
      if (weights[lane] >= least) total += weights[lane], *end++ = {some[lane], weights[lane], first + lane};
  }
  float edge = -INFINITY;  // the lowest score that stays
  bool is_tie_split = false;
  if (settings.top_p < 1) {
    std::iter_swap(std::max_element(begin, end), end - 1);  // the best always stays
    Candidate* kept = drop_lowest(begin, end - 1, dropped, total + dropped, 1 - settings.top_p);
    edge = std::min_element(kept, end)->score;
    is_tie_split = kept > begin && std::max_element(begin, kept)->score == edge;
  }
  float best = 0;
  for (; begin < end; begin++) {
    double uniform = noise[begin->token];
    if (begin->score < edge || begin->weight <= best * uniform) continue;  // the logarithm is at least that
    if (float ratio = begin->weight / float(-std::log1p(-uniform)); ratio > best) best = ratio, token = begin->token;
  }
  return is_tie_split && scores[token] == edge ? UNDECIDED : token;
}

}  // namespace

extern "C" void choose_greedily(const Choice* args) {
  const View& logits = args->logits;
  const View* forbidden = args->too_short.integer(0) > 0 ? &args->eos : nullptr;
  with_type(logits.dtype, [&](auto type) {
    for (int64_t row = 0; row < logits.size[0]; row++)
      *args->report.at<int64_t>(0, row) = best_token(logits.at<decltype(type)>(row), logits.size[1], forbidden);
  });
  accept(*args);
}

// It only fills the report's first row.
extern "C" void draw_tokens(const ChoiceBySettings* args) {
  int64_t rows = args->choice.logits.size[0], count = args->choice.logits.size[1];
  Settings settings = read_as<Settings>(args->settings.data);
  for_each_task(threads_for(rows * count, args->threads), rows, [&](int64_t row) {
    *args->choice.report.at<int64_t>(0, row) = draw(scores_of(*args, settings, row), count, settings, args->noise.at<double>(row));
  });
}

extern "C" void accept_drawn(const ChoiceBySettings* args) {
  const View& report = args->choice.report;
  for (int64_t row = 0; row < report.size[1]; row++) *args->seen.at<bool>(row, report.integer(0, row)) = true;
  accept(args->choice);
}
