// Forward in 8 bits, on what quantize.cu has made. docs/quantization.md has the arithmetic.
#include <type_traits>

#include "attention/forward.cuh"

#ifndef TURNS
#define TURNS 0
#endif
#ifndef PREBIAS
#define PREBIAS 0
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
MAGI_DEVICE int hidden_like(int) { return int(0xff800000) - (PREBIAS ? 0 : kBiasBits); }
MAGI_DEVICE float hidden_like(float) { return -INFINITY; }
MAGI_DEVICE float biased(int score) { return __int_as_float(score + (PREBIAS ? 0 : kBiasBits)); }
MAGI_DEVICE float biased(float score) { return score; }

constexpr int kScores = kQuantizedKeys / 2;  // A thread's share of a warpgroup's.

// A softmax that shifts every tile anew, so that the tile's largest weight in each row is E4M3's largest number.
struct TileSoftmax : Totals {
  // A tile whose logits are this far below the row's largest counts for nothing. The bound keeps the sums finite.
  static constexpr float kDepth = 24, kLog2Largest = 8.8073549f, kLowest = -1e38f;

  float scale[2];  // From scores to logits.
  float high[2] = {kLowest, kLowest};

  // Moves the shift to a tile with these largest scores. What a row has summed so far must change by `factor`.
  MAGI_DEVICE void follow(const float (&top)[2], float (&factor)[2]) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float logit = __fmul_ru(top[row], scale[row]);
      const float moved = __fsub_ru(fmaxf(logit, high[row] - kDepth), kLog2Largest);
      high[row] = fmaxf(high[row], logit);
      factor[row] = fast_exp2(shift[row] - moved);
      shift[row] = moved;
    }
  }

  // A word of the weights has two neighbouring scores of a row, and the two that lie eight keys on.
  MAGI_DEVICE static void weigh(const float (&exponents)[kScores], uint32_t (&weights)[kScores / 4]) {
#pragma unroll
    for (int i = 0; i < kScores / 4; ++i) {
      const float* const first = exponents + i / 2 * 8 + i % 2 * 2;
      weights[i] = pack_e4m3(fast_exp2(first[0]), fast_exp2(first[1]), fast_exp2(first[4]), fast_exp2(first[5]));
    }
  }
};

// Of this thread's two rows.
template <typename Score>
MAGI_DEVICE void find_tops(const Score (&scores)[kScores], float (&tops)[2]) {
  Score parts[2][2];
#pragma unroll
  for (int i = 0; i < kScores; i += 2) {
    Score& part = parts[row_of(i)][i / 4 % 2];
    part = i < 8 ? max(scores[i], scores[i + 1]) : max(max(part, scores[i]), scores[i + 1]);
  }
  Score most[] = {max(parts[0][0], parts[0][1]), max(parts[1][0], parts[1][1])};
#pragma unroll
  for (int distance = 1; distance < 4; distance *= 2) {
    const Score others[] = {__shfl_xor_sync(kAllLanes, most[0], distance),
                            __shfl_xor_sync(kAllLanes, most[1], distance)};
    most[0] = max(most[0], others[0]), most[1] = max(most[1], others[1]);
  }
  tops[0] = biased(most[0]), tops[1] = biased(most[1]);
}

// The products take half as long as in 16 bits, so the softmax sets the pace. A step weighs one tile while
// Q K runs for the next, which may be the next job's, and finds that one's largest scores while P V runs.
//
// The accumulator of an 8-bit product keeps only some 13 bits. So each P V starts afresh, and joins an fp32 output.
template <typename V>
struct Quantized : Attender<V> {
  using Base = Attender<V>;
  using Base::arguments, Base::shared, Base::warp, Base::ring, Base::steps;
  using Score = V::Score;
  static constexpr int kCount = V::kValueDim / 2;

  Score scores[kScores];
  float top[2], out[kCount];
  TileSoftmax softmax;

  // Of a row of this thread: see Quantization in launch.h.
  MAGI_DEVICE float2 row_terms(const Band& band, int row) const {
    const float2* const terms = arguments.quantization.rows + band.token(row) * arguments.packing.heads;
    return band.has(row) ? __ldg(terms + band.span.head) : float2{1, 0};
  }

  MAGI_DEVICE void await_tiles() const {
    shared.full[ring.slot].wait(ring.parity);
    shared.full[ring.slot + 1].wait(ring.parity);
  }

  // `count` numbers the job of the next tile. Without one, the keys are zeros and the last.
  MAGI_DEVICE void step(unsigned count) {
    const int key_slot = ring.advance().slot, value_slot = ring.advance().slot;
    const KeyTile tile = shared.key_tiles[key_slot];
    float factor[2], fresh[kCount + 4];
    softmax.follow(top, factor);
    float exponents[kScores];
#pragma unroll
    for (int i = 0; i < kScores; ++i)
      exponents[i] = fmaf(biased(scores[i]), softmax.scale[row_of(i)], -softmax.shift[row_of(i)]);
    pin(exponents);
    if (TURNS) await_turn(1 + warp);
    if constexpr (PREBIAS && std::is_integral_v<Score>) fill_bias(scores, shared.bias);
    multiply_bytes<V::kKeyDim, PREBIAS && std::is_integral_v<Score> ? kAdd : kAssign>(
        scores, rows_of(shared.q[count % 2], warp / 4 * 64), rows_of(shared.keys(key_slot)));
    Sight sight(arguments.schedule, tile, warp);
    uint32_t weights[kScores / 4];
    softmax.weigh(exponents, weights);
    multiply_bytes(fresh, weights, rows_of(shared.values(value_slot)));
    if (TURNS) pass_turn(1 + (warp ^ 4));

    const bool arrived = shared.full[ring.slot].test(ring.parity) & shared.full[ring.slot + 1].test(ring.parity);
    wait_for<1>(scores);
    if (sight.partial(V::kKeys)) hide(scores, sight.fill(), hidden_like(Score{}));
    find_tops(scores, top);
    pin(top);
    if (steps && !arrived) await_tiles();  // Its branch also keeps ptxas from moving the next wait up.
    wait_for<0>(fresh);
#pragma unroll
    for (int i = 0; i < kCount; ++i) out[i] = fmaf(out[i], factor[row_of(i)], fresh[i]);
#pragma unroll
    for (int row = 0; row < 2; ++row) softmax.sum[row] = fmaf(softmax.sum[row], factor[row], fresh[kCount + 2 * row]);
    pin(out);
    if (this->releases && elect())
      shared.free[key_slot].arrive_in(warp % 4), shared.free[value_slot].arrive_in(warp % 4);
  }

  MAGI_DEVICE void write(const Share& share) {
    const int head = share.band.empty() ? 0 : share.band.span.head;
    const float* const reaches = arguments.quantization.scales + (head * kScaleRows + kValueReach) * V::kValueDim;
    float offset[2];
    Totals totals;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      offset[row] = row_terms(share.band, row).y;
      totals.shift[row] =
          fmaf(-kBias<Score>, softmax.scale[row], softmax.shift[row]) + offset[row] - softmax.kLog2Largest;
      totals.sum[row] = softmax.sum[row] * (kLargestE4m3 / 4);  // The values' factor; and a quarter for each thread.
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
    this->write_result(arguments.quantization.type, share, totals, peak, out);
  }

  // Eight rows of ones follow each tile of values, so that P V also sums the weights. Each warp writes them all.
  MAGI_DEVICE void write_ones() const {
    constexpr uint32_t kOnes = 0x38383838;
    for (int slot = 1; slot < shared.kSlots; slot += 2) {
      uint4* const rows = reinterpret_cast<uint4*>(&shared.values(slot) + 1);
      rows[lane()] = rows[32 + lane()] = {kOnes, kOnes, kOnes, kOnes};
    }
    if (PREBIAS) {
      uint4* const rows = reinterpret_cast<uint4*>(shared.bias);
      rows[lane()] = rows[32 + lane()] = {0x6a6a6a6a, 0x6a6a6a6a, 0x6a6a6a6a, 0x6a6a6a6a};       // 3072
      rows[64 + lane()] = rows[96 + lane()] = {0x58585858, 0x58585858, 0x58585858, 0x58585858};  // 128
    }
    fence_async();
    __syncwarp();
  }

  // The first step of all weighs nothing of use.
  MAGI_DEVICE void run() {
    if (!this->await_job(0)) return;
    write_ones();
    await_tiles();
    if (TURNS && warp >= 4) pass_turn(1 + (warp ^ 4));
    bool first = true;
#pragma unroll 1
    for (unsigned count = 0;;) {
      step(count);
      if (first) {
        const Band band = this->share_of(count).band;
        const float scales[] = {steps ? row_terms(band, 0).x : 0, steps ? row_terms(band, 1).x : 0};
        if (count) write(this->share_of(count - 1));
        if (steps == 0) break;
        softmax = {{.shift = {softmax.kLowest, softmax.kLowest}}, {scales[0], scales[1]}};
#pragma unroll
        for (int i = 0; i < kCount; ++i) out[i] = 0;
      }
      first = --steps == 0;
      if (first) {
        if (elect()) shared.q_free[count % 2].arrive();
        this->await_job(++count);
      }
    }
    if (TURNS && warp < 4) await_turn(1 + warp);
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
