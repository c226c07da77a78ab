// Forward in 8 bits, on what quantize.cu has made. docs/quantization.md has the arithmetic.
#include <type_traits>

#include "attention/forward.cuh"

#ifndef TURNS
#define TURNS 0
#endif

namespace magi {
namespace {

template <typename OwnScore, int kDim>
struct Bytes {
  using Score = OwnScore;  // Of INT8 products an int, of E4M3 ones a float.
  static constexpr bool kQuantized = true;
  static constexpr int kKeyDim = kDim, kValueDim = kDim, kKeys = kQuantizedKeys;
};

// Added to an integer score, the bits of kBias make those of the float kBias + score, and of a hidden one -inf.
template <typename Score>
constexpr float kBias = std::is_integral_v<Score> ? 0x1.8p23f : 0;
constexpr int kBiasBits = 0x4b400000;
MAGI_DEVICE int hidden_like(int) { return int(0xff800000) - kBiasBits; }
MAGI_DEVICE float hidden_like(float) { return -INFINITY; }
MAGI_DEVICE float biased(int score) { return __int_as_float(score + kBiasBits); }
MAGI_DEVICE float biased(float score) { return score; }

// A softmax that shifts every tile anew, so that the tile's largest weight in each row is E4M3's largest number.
struct TileSoftmax : Totals {
  // A tile whose logits are this far below the row's largest counts for nothing. The bound keeps the sums finite.
  static constexpr float kDepth = 24, kLog2Largest = 8.8073549f, kLowest = -1e38f;

  float scale[2];  // From scores to logits.
  float high[2] = {kLowest, kLowest};

  // Moves the shift to a tile. What a row has summed so far must change by `factor`.
  template <typename Score, int kCount>
  MAGI_DEVICE void follow(const Score (&scores)[kCount], float (&factor)[2]) {
    Score tops[2][2];
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      Score& top = tops[row_of(i)][i / 4 % 2];
      top = i < 8 ? max(scores[i], scores[i + 1]) : max(max(top, scores[i]), scores[i + 1]);
    }
    Score top[] = {max(tops[0][0], tops[0][1]), max(tops[1][0], tops[1][1])};
#pragma unroll
    for (int distance = 1; distance < 4; distance *= 2) {
      const Score others[] = {__shfl_xor_sync(kAllLanes, top[0], distance), __shfl_xor_sync(kAllLanes, top[1], distance)};
      top[0] = max(top[0], others[0]), top[1] = max(top[1], others[1]);
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float logit = __fmul_ru(biased(top[row]), scale[row]);
      high[row] = fmaxf(high[row], logit);
      const float moved = __fsub_ru(fmaxf(logit, high[row] - kDepth), kLog2Largest);
      factor[row] = fast_exp2(shift[row] - moved);
      shift[row] = moved, sum[row] *= factor[row];
    }
  }

  // A word of the weights has two neighbouring scores of a row, and the two that lie eight keys on.
  template <typename Score, int kCount>
  MAGI_DEVICE void weigh(const Score (&scores)[kCount], uint32_t (&weights)[kCount / 4]) {
#pragma unroll
    for (int i = 0; i < kCount / 4; ++i) {
      const int row = i % 2;
      float four[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        four[j] = fast_exp2(fmaf(biased(scores[i / 2 * 8 + 2 * row + j / 2 * 4 + j % 2]), scale[row], -shift[row]));
        sum[row] += four[j];
      }
      weights[i] = pack_e4m3(four[0], four[1], four[2], four[3]);
    }
  }
};

// The accumulator of an 8-bit product keeps only some 13 bits. So each P V starts afresh, and then joins the fp32 output.
template <typename V>
struct Quantized : Attender<V> {
  using Base = Attender<V>;
  using Base::arguments, Base::shared, Base::warp, Base::ring, Base::steps;
  using Score = V::Score;
  static constexpr bool kTakesTurns = TURNS;
  static constexpr int kCount = V::kValueDim / 2;

  uint32_t weights[V::kKeys / 8];
  float out[kCount], fresh[kCount];
  float factor[2];  // On `out`, when the product of `weights` joins it.
  TileSoftmax softmax;

  MAGI_DEVICE bool begin(unsigned count) { return this->await_job(count); }

  // Of a row of this thread: see Quantization in launch.h.
  MAGI_DEVICE float2 row_terms(const Band& band, int row) const {
    const float2* const terms = arguments.quantization.rows + band.token(row) * arguments.packing.heads;
    return band.has(row) ? __ldg(terms + band.span.head) : float2{1, 0};
  }

  MAGI_DEVICE void absorb() {
#pragma unroll
    for (int i = 0; i < kCount; ++i) out[i] = fmaf(out[i], factor[row_of(i)], fresh[i]);
  }

  MAGI_DEVICE int start_values() {
    const auto [slot, parity] = ring.advance();
    shared.full[slot].wait(parity);
    multiply_bytes(fresh, weights, rows_of(shared.values(slot)));
    return slot;
  }

  // Takes a job's last P V to its end. Returns the slot of the values.
  MAGI_DEVICE int drain() {
    const int slot = start_values();
    wait_for<0>(fresh);
    absorb();
    pin(out);
    return slot;
  }

  MAGI_DEVICE void write(unsigned count) {
    const Share share = this->share_of(count);
    const int head = share.band.empty() ? 0 : share.band.span.head;
    const float* const reaches = arguments.quantization.scales + (head * kScaleRows + kValueReach) * V::kValueDim;
    float offset[2];
    Totals totals;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      offset[row] = row_terms(share.band, row).y;
      totals.shift[row] = fmaf(-kBias<Score>, softmax.scale[row], softmax.shift[row]) + offset[row] - softmax.kLog2Largest;
      totals.sum[row] = softmax.sum[row] * kLargestE4m3;  // The values' factor.
    }
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const float2 reach = __ldg(reinterpret_cast<const float2*>(reaches) + i + lane() % 4);
      out[i] *= reach.x, out[i + 1] *= reach.y, out[i + 2] *= reach.x, out[i + 3] *= reach.y;
    }
    const auto peak = [&](int row) {
      const float high = softmax.high[row];
      return high == softmax.kLowest ? -INFINITY : fmaf(-kBias<Score>, softmax.scale[row], high) + offset[row];
    };
    this->write_result(arguments.quantization.type, share, totals, [&] { return float2{peak(0), peak(1)}; }, out);
  }

  MAGI_DEVICE void start_scores(Score (&scores)[V::kKeys / 2], unsigned count, int slot) {
    multiply_bytes<V::kKeyDim>(scores, rows_of(shared.q[count % 2], warp / 4 * 64), rows_of(shared.keys(slot)));
  }

  // From a step's scores to its weights. `before_weights` must see to it that the last step's are no longer read.
  MAGI_DEVICE void weigh(Score (&scores)[V::kKeys / 2], Sight& sight, unsigned count, int slot, auto before_weights) {
    this->release(slot);
    if (steps == 1 && elect()) shared.q_free[count % 2].arrive();
    sight.apply(scores, hidden_like(Score{}));
    float next[2];
    softmax.follow(scores, next);
    shared.full[ring.slot].wait(ring.parity);  // The next step's keys.
    before_weights();
    factor[0] = next[0], factor[1] = next[1];
    softmax.weigh(scores, weights);
    pin(weights), pin(softmax.sum);
  }

  // The registers have no room to write a result beside a product.
  MAGI_DEVICE void first_step(unsigned count) {
    if (kTakesTurns) await_turn(1 + warp);
    const int key_slot = ring.advance().slot;
    this->release(drain());
    if (kTakesTurns) pass_turn(1 + (warp ^ 4));
    const Band band = this->share_of(count).band;
    const float scales[] = {row_terms(band, 0).x, row_terms(band, 1).x};
    if (count) write(count - 1);
    Score scores[V::kKeys / 2];
    start_scores(scores, count, key_slot);
    Sight sight(arguments.schedule, shared.key_tiles[key_slot], warp);
    softmax = {{.shift = {softmax.kLowest, softmax.kLowest}}, {scales[0], scales[1]}};
    wait_for<0>(scores);
    weigh(scores, sight, count, key_slot, [] {});
#pragma unroll
    for (int i = 0; i < kCount; ++i) out[i] = 0;
  }

  MAGI_DEVICE void later_step(unsigned count) {
    if (kTakesTurns) await_turn(1 + warp);
    const int key_slot = ring.advance().slot;
    const KeyTile tile = shared.key_tiles[key_slot];
    Score scores[V::kKeys / 2];
    start_scores(scores, count, key_slot);
    const int value_slot = start_values();
    if (kTakesTurns) pass_turn(1 + (warp ^ 4));
    Sight sight(arguments.schedule, tile, warp);
    wait_for<1>(scores);
    weigh(scores, sight, count, key_slot, [&] {
      wait_for<0>(fresh);
      absorb();
    });
    pin(out);
    this->release(value_slot);
  }

  MAGI_DEVICE void end(unsigned count) {
    drain();
    write(count);
  }
};

template <typename Score>
void launch_as(const ForwardArguments& arguments, const Launch& launch) {
  if (launch.kind.key_dim == 64) return launch_forward<Quantized<Bytes<Score, 64>>>(arguments, launch);
  launch_forward<Quantized<Bytes<Score, 128>>>(arguments, launch);
}

}  // namespace

void launch_8bit_forward(const ForwardArguments& arguments, const Launch& launch) {
  arguments.quantization.integers ? launch_as<int>(arguments, launch) : launch_as<float>(arguments, launch);
}

}  // namespace magi
