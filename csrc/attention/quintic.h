// A softcap as a polynomial, for the logits that are well inside it.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <numbers>

namespace magi {

// A larger cap would overflow a float on the way. This one changes no logit below 1e16.
constexpr double kLargestCap = 1e20;

// With x = `factor` * score, the capped logit in base 2 is x * ((x^2 + `offset`)^2 + `rest`). That serves the scores up
// to `reach`, in a row that has one above `floor`.
struct Quintic {
  float factor = 0, offset = 0, rest = 0, reach = 0, floor = -INFINITY;
  // How far a row's largest score may outgrow the shift of its softmax. One below `slack_from` gets no slack.
  float slack = 0, slack_from = -INFINITY;
};

inline Quintic fit_quintic(double scale, double softcap, bool fp16, bool wants_maxima) {
  // From -0.5 to 0.5 this is tanh, to 2.3e-5 of its value. It rises everywhere, and faster than tanh beyond there.
  constexpr double kFirst = 0.99997743, kThird = -0.33169136, kFifth = 0.11520896;
  softcap = std::min(softcap, kLargestCap);
  const double inner = scale / softcap, bound = softcap * std::numbers::log2e, unit = std::pow(kFifth * bound, 0.2);
  const double offset = kThird / kFifth / 2 * unit * unit;
  // Backward takes the real tanh, so a large cap must not let the difference grow with the logits.
  const double reach = std::min(0.5, 32 / softcap);
  // Scores below -reach get too little weight. Beside a logit that leads theirs by this much, in base 2, each lacks
  // less than 2^-25 of that one's weight, which a sum in fp32 would round away too. Under a smaller cap they would lack
  // more.
  constexpr double kLead = 16, kSmallestCap = 20;
  const float floor = softcap < kSmallestCap ? INFINITY : std::atanh(kLead / bound - std::tanh(reach)) / inner;
  // A move of the shift costs a second try, so the slack, as a power of 2, is as much as the type safely holds.
  const double slack = fp16 ? 14 : 30;
  return {
      .factor = std::max(float(unit * inner), FLT_MIN),  // Hidden scores are -inf, and 0 would make them NaN.
      .offset = float(offset),
      .rest = float(kFirst * bound / unit - offset * offset),
      .reach = float(reach / inner),
      .floor = floor,
      .slack = float(slack / (scale * std::numbers::log2e)),
      // A row's limit must be its very maximum below a floor that it can reach, and below 0 if that maximum is wanted.
      .slack_from = std::max(std::isinf(floor) ? -INFINITY : floor, wants_maxima ? 0 : -INFINITY),
  };
}

}  // namespace magi
