// Takes a warp's sums through the epilogue. Settings:
//   STAGED     1 if the 16-bit arrays of the result's shape have rows of whole, aligned runs
//   SCATTERED  1 if the result's columns are in the order of the weight's, which `Results::order` gives
//
// A fragment is 8 rows by 8 columns, of which a lane holds two rows of one column. Four fragments at a time pass
// through shared memory, which turns them so that lane l has the run in row l / 4 of fragment l % 4.
#pragma once
#include "mma_prefill/tiling.cuh"

constexpr u32 FRAGMENT_PITCH = 160;  // its 128 bytes, and padding that spreads the turning accesses over all banks
static_assert(WARPS * 4 * FRAGMENT_PITCH <= SLOT_BYTES, "the buffers are in the slot that a job fills last");

// The fragments of an array, band by band. If HALVED, it has only those of each slab's first 8 columns.
template <bool HALVED> struct FragmentOrder {
  static constexpr u32 WIDTH = HALVED ? SLABS : 2 * SLABS, COUNT = BANDS * WIDTH, FOURS = ceil_div(COUNT, 4);

  static DEVICE float* sums_of(Sums& sums, u32 fragment) {
    const u32 across = fragment % WIDTH;
    return sums[HALVED ? across : across / 2][fragment / WIDTH] + (HALVED ? 0 : across % 2 * 2);
  }
};

struct Results {
  const Epilogue epilogue;
  const u32* order;
  u32 row, end_row, column, lane, buffer;

  DEVICE Results(const Epilogue& epilogue, const u32* order, const Job& job, const Warp& warp)
      : epilogue(epilogue), order(order), row(job.row), end_row(job.row + job.rows), lane(warp.lane) {
    column = job.strip * STRIP + warp.slab * 16;
    buffer = shared_address((STAGES - 1) * SLOT_BYTES + warp.index * 4 * FRAGMENT_PITCH);
  }

  // The lane's run in the four fragments from `first`, or null.
  template <bool HALVED> DEVICE uint4* run_of(Operand operand, u32 first) const {
    constexpr u32 WIDTH = FragmentOrder<HALVED>::WIDTH;
    const u32 down = first / WIDTH * 8, across = first % WIDTH * RUN;
    const u32 own_row = row + lane % 4 / WIDTH * 8 + lane / 4, own_column = (column >> HALVED) + lane % 4 % WIDTH * RUN;
    char* const run = epilogue.at<u16>(operand, own_row, own_column) + down * epilogue.steps.row[operand] + across * 2;
    return own_row + down < end_row && own_column + across < epilogue.n >> HALVED ? reinterpret_cast<uint4*>(run)
                                                                                  : nullptr;
  }

  // `visit` takes each sum that belongs to the array, with its row and its column of the product.
  template <bool HALVED, class Visit> DEVICE void each_sum(Sums& sums, Visit visit) const {
    using Order = FragmentOrder<HALVED>;
    UNROLL
    for (u32 i = 0; i < 2 * Order::COUNT; ++i)
      visit(Order::sums_of(sums, i / 2) + i % 2, row + lane % 4 * 2 + i / 2 / Order::WIDTH * 8 + i % 2,
            column + lane / 4 + i / 2 % Order::WIDTH * (HALVED ? 16 : 8));
  }

  template <class T, bool HALVED> DEVICE void store(Operand operand, Sums& sums) const {
    using Order = FragmentOrder<HALVED>;
    if constexpr (STAGED && sizeof(T) == 2) {
      UNROLL
      for (u32 first = 0; first < Order::COUNT; first += 4) {
        __syncwarp();
        UNROLL
        for (u32 i = 0; i < 4; ++i) {
          const float* pair = Order::sums_of(sums, min(first + i, Order::COUNT - 1));
          T two[2];
          round_pair(two, pair[0], pair[1]);
          u32 word;
          memcpy(&word, two, sizeof(word));
          at_address<u32>(buffer + i * FRAGMENT_PITCH + lane * 4) = word;
        }
        __syncwarp();
        u32 words[4];
        load_matrices_transposed(words, buffer + lane % 8 / 2 * FRAGMENT_PITCH + (lane / 8 * 2 + lane % 2) * 16);
        if (uint4* const run = run_of<HALVED>(operand, first)) *run = {words[0], words[1], words[2], words[3]};
      }
    } else if constexpr (present<T>) {
      each_sum<HALVED>(sums, [&](const float* sum, u32 own_row, u32 own_column) {
        if (own_row < end_row && own_column < epilogue.n)
          epilogue.store<T>(operand, own_row,
                            SCATTERED ? order[own_column]
                            : HALVED  ? result_column(own_column)
                                      : own_column,
                            *sum);
      });
    }
  }

  // All of it is read before any result is stored, since out may be the residual.
  template <class T> DEVICE void apply_side(Sums& sums) const {
    using Order = FragmentOrder<false>;
    if constexpr (STAGED && sizeof(T) == 2) {
      uint4 runs[Order::FOURS] = {};
      UNROLL
      for (u32 four = 0; four < Order::FOURS; ++four)
        if (const uint4* const run = run_of<false>(SIDE_INPUT, 4 * four)) runs[four] = *run;
      UNROLL
      for (u32 first = 0; first < Order::COUNT; first += 4) {
        __syncwarp();
        at_address<uint4>(buffer + lane % 4 * FRAGMENT_PITCH + lane / 4 * 16) = runs[first / 4];
        __syncwarp();
        u32 words[4];
        T sides[8];
        load_matrices_transposed(words, buffer + lane / 8 * FRAGMENT_PITCH + lane % 8 * 16);
        memcpy(sides, words, sizeof(words));
        UNROLL
        for (u32 i = 0; i < 8; ++i) {
          float& sum = Order::sums_of(sums, first + i / 2)[i % 2];
          sum = with_side(ACTIVATION, sum, float(sides[i]));
        }
      }
    } else if constexpr (present<T>) {
      each_sum<false>(sums, [&](float* sum, u32 own_row, u32 own_column) {
        *sum = with_side(ACTIVATION, *sum, epilogue.side(own_row, own_column, own_row < end_row).value());
      });
    }
  }

  DEVICE void finish(Sums& sums, const Column (&columns)[SLABS][2], float alpha) const {
    UNROLL
    for (u32 i = 0; i < SLABS * BANDS * 4; ++i) {
      float& sum = sums[i / (BANDS * 4)][i / 4 % BANDS][i % 4];
      sum = columns[i / (BANDS * 4)][i / 2 % 2].z(sum, WEIGHT_GAIN * alpha);
    }
    store<SECOND_T, false>(SECOND_RESULT, sums);
    each_sum<GATED>(sums, [](float* sum, u32, u32) { *sum = before_side(ACTIVATION, *sum, sum[2 * GATED]); });
    if (epilogue.pointers.of[SIDE_INPUT]) apply_side<SIDE_T>(sums);
    store<OUT_T, GATED>(OUT, sums);
  }
};
