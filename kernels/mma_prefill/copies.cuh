// The asynchronous copies that fill the ring, in pieces of 16 bytes. All threads of the block take part.
//
// Rows past a tile's and strips past the weight's are left stale, which reaches only sums that are not stored. Columns
// past K become zeros.
#pragma once
#include "mma_prefill/tiling.cuh"

// The rest of the piece becomes zeros. A stage of 8-bit codes has half of each row's cache line, so L2 fetches the
// rest.
DEVICE void copy_bytes(u32 to, const void* from, u32 bytes) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" : : "r"(to), "l"(from), "r"(bytes) : "memory");
}

struct ActivationCopies {
  static constexpr u32 ROUND_ROWS = THREADS / 8, ROUNDS = ceil_div(TILE_M, ROUND_ROWS);
  const char* x;
  u32 sources[ROUNDS], row_bytes, to;
  int rows_left, columns_left;

  template <class SourceOf> DEVICE void start(const Factors& in, const Job& job, SourceOf source_of) {
    const u32 row = threadIdx.x / 8, piece = threadIdx.x % 8, column = job.first_stage * STAGE_K + piece * 8;
    x = in.x + column * 2, row_bytes = in.x_row_bytes, to = row * ROW_BYTES + (piece ^ row % 8) * 16;
    rows_left = job.rows - row, columns_left = in.k - column;
    UNROLL
    for (u32 i = 0; i < ROUNDS; ++i) sources[i] = source_of(job.row + min(row + i * ROUND_ROWS, job.rows - 1));
  }

  DEVICE void next(u32 slot, bool wanted) {
    UNROLL
    for (u32 i = 0; i < ROUNDS; ++i)
      if (wanted && int(i * ROUND_ROWS) < rows_left)
        copy_or_zero(slot + to + i * ROUND_ROWS * ROW_BYTES, x + u64(sources[i]) * row_bytes, columns_left > 0);
    x += 2 * STAGE_K, columns_left -= STAGE_K;
  }
};

// A line is a row of the stored weight or, of 4-bit codes, a whole strip. A stage takes PIECES pieces of each line.
struct CodeCopies {
  static constexpr u32 STRIP_LINES = CODE_BITS == 4 ? 1 : STRIP, PIECES = CODE_BYTES / STRIP_LINES / 16;
  static constexpr u32 ROUND_LINES = THREADS / PIECES, ROUNDS = ceil_div(STRIPS * STRIP_LINES, ROUND_LINES);
  const u8* from;
  i64 to_up;
  u32 pitch, to;
  int across_left, along_left;  // the weight's lines and columns, from this thread's first

  static_assert(!TWO_WEIGHTS || ROUND_LINES <= STRIP / 2, "a round reads one of the two weights");

  // Where a line of the tile is in the stored weight, as a line and a stage along it, relative to the tile's first.
  static DEVICE constexpr uint2 place_of(u32 line) {
    if (K_FIRST) return {line % STRIP_LINES, line / STRIP_LINES};
    return {TWO_WEIGHTS ? line / STRIP * (STRIP / 2) + line % (STRIP / 2) : line, 0};
  }

  DEVICE void start(const Factors& in, const Job& job) {
    const u32 rows = (K_FIRST ? in.k : in.n) >> TWO_WEIGHTS, columns = K_FIRST ? in.n : in.k;
    const u32 line = threadIdx.x / PIECES, piece = threadIdx.x % PIECES;
    const u32 across = ((K_FIRST ? job.first_stage : job.strip) * STRIP_LINES >> TWO_WEIGHTS) + place_of(line).x;
    const u32 along = (K_FIRST ? job.strip : job.first_stage) + place_of(line).y;
    pitch = DENSE ? in.dense_row_bytes : ceil_div(columns, CHUNK) * (CHUNK / STAGE_K) * PIECES * 16;
    from = in.codes + u64(across) * pitch + (along * PIECES + piece) * 16, to_up = in.up_codes - in.codes;
    to = CODES_AT + (line * PIECES + (piece ^ (DENSE ? line % 8 : CODE_BITS == 8 ? line / 2 % 4 : 0))) * 16;
    across_left = (DENSE ? rows : ceil_div(rows, STRIP) * STRIP_LINES) - across;
    along_left = columns - along * STAGE_K - (DENSE ? piece * 8 : 0);
  }

  DEVICE void next(u32 slot, bool wanted) {
    UNROLL
    for (u32 line = 0; line < ROUNDS * ROUND_LINES; line += ROUND_LINES) {
      const uint2 place = place_of(line);
      const bool is_up = TWO_WEIGHTS && line % STRIP >= STRIP / 2, has_line = int(place.x) < across_left;
      const bool in_tile =
          line + ROUND_LINES <= STRIPS * STRIP_LINES || line + threadIdx.x / PIECES < STRIPS * STRIP_LINES;
      const int columns = along_left - place.y * STAGE_K;
      const u32 bytes = !DENSE ? 16 : has_line ? 2 * min(max(columns, 0), 8) : 0;
      if (wanted && in_tile && (DENSE || (K_FIRST ? columns > 0 : has_line)))
        copy_bytes(slot + to + line * PIECES * 16,
                   from + (is_up ? to_up : 0) + u64(place.x) * pitch + place.y * PIECES * 16, bytes);
    }
    if (K_FIRST) from += u64(STRIP_LINES) * pitch, across_left -= STRIP_LINES;
    else from += PIECES * 16, along_left -= STAGE_K;
  }
};

// A thread copies the same piece of every stage's scales or zero points.
struct RecordCopies {
  static constexpr u32 PIECES = RECORD_BYTES / 16, ROUNDS = ceil_div(STRIPS * PIECES, THREADS);
  struct Piece {
    const u8* from;  // in the weight's first record, or null
    u32 strip, index, record_bytes;
  } pieces[ROUNDS ? ROUNDS : 1];
  u32 stages_along;

  DEVICE void start(const Factors& in, const Job& job) {
    stages_along = ceil_div(K_FIRST ? in.n : in.k, CHUNK) * (CHUNK / STAGE_K);
    UNROLL
    for (u32 round = 0; round != ROUNDS; ++round) {
      const u32 i = round * THREADS + threadIdx.x, own = i / max(PIECES, 1), byte = (i - own * PIECES) * 16;
      const bool is_zero = ZERO_POINTS && byte + 1 > SCALE_BYTES;
      Piece& piece = pieces[round];
      piece.from = is_zero ? in.zeros + (byte - SCALE_BYTES) : in.scales + byte;
      if (own >= STRIPS || (job.strip + own) * STRIP >= in.n) piece.from = nullptr;
      piece.strip = K_FIRST ? job.first_stage : job.strip + own;
      piece.index = piece.strip * stages_along + (K_FIRST ? job.strip + own : job.first_stage);
      piece.record_bytes = is_zero ? STRIP : STRIP * sizeof(SCALE_T);
    }
  }

  DEVICE void next(u32 slot, bool wanted) {
    UNROLL
    for (u32 round = 0; round != ROUNDS; ++round) {
      Piece& piece = pieces[round];
      const u8* const from = piece.from + first_record(piece.strip, piece.index) * piece.record_bytes;
      if (wanted && piece.from) copy_bytes(slot + RECORDS_AT + (round * THREADS + threadIdx.x) * 16, from, 16);
      piece.index += K_FIRST ? stages_along : 1, piece.strip += K_FIRST;
    }
  }
};

// Each stage is one group of copies, which is empty past the job's last.
struct Copies {
  ActivationCopies x;
  CodeCopies codes;
  RecordCopies records;
  int stages_left;

  // Requests a job's first stages, into all slots but the last.
  template <class SourceOf> DEVICE void start(const Factors& in, const Job& job, SourceOf source_of) {
    x.start(in, job, source_of), codes.start(in, job), records.start(in, job);
    stages_left = job.stages;
    NO_UNROLL
    for (u32 slot = shared_address(0); slot != shared_address((STAGES - 1) * SLOT_BYTES); slot += SLOT_BYTES)
      weight(slot), activations(slot);
  }

  // These two take turns.
  DEVICE void weight(u32 slot) { codes.next(slot, stages_left > 0), records.next(slot, stages_left > 0); }
  DEVICE void activations(u32 slot) { x.next(slot, stages_left-- > 0), commit_copies(); }
};
