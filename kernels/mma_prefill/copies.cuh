// The asynchronous copies that fill the ring, in pieces of 16 bytes. All threads of the block take part.
//
// Rows past a tile's and strips past the weight's are left stale, which reaches only sums that are not stored. Columns
// past K become zeros.
#pragma once
#include "mma_prefill/tiling.cuh"

// Copies `bytes` of a piece, and makes the rest zeros. With the condition inside, the main loop stays one basic block.
// A stage of 8-bit codes has half of each row's cache line, so L2 fetches the whole line.
DEVICE void copy_if(bool wanted, u32 to, const void* from, u32 bytes) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %3, 0; @p cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;}"
               :
               : "r"(to), "l"(from), "r"(bytes), "r"(u32(wanted))
               : "memory");
}

struct ActivationCopies {
  static constexpr u32 ROUND_ROWS = THREADS / 8, ROUNDS = ceil_div(TILE_M, ROUND_ROWS);
  const char* rows[ROUNDS];
  u32 to;
  int rows_left, column, k;

  template <class SourceOf> DEVICE void start(const Factors& in, const Job& job, SourceOf source_of) {
    const u32 row = threadIdx.x / 8, piece = threadIdx.x % 8;
    to = row * ROW_BYTES + (piece ^ row % 8) * 16;
    rows_left = job.rows - row, column = job.first_stage * STAGE_K + piece * 8, k = in.k;
    UNROLL
    for (u32 i = 0; i < ROUNDS; ++i)
      rows[i] = in.x + u64(source_of(job.row + min(row + i * ROUND_ROWS, job.rows - 1))) * in.x_row_bytes;
  }

  // No job has more than MOST_ROWS rows.
  template <u32 MOST_ROWS> DEVICE void next(u32 slot, bool wanted) {
    UNROLL
    for (u32 row = 0; row < MOST_ROWS; row += ROUND_ROWS)
      copy_if(wanted & int(row) < rows_left, slot + to + row * ROW_BYTES, rows[row / ROUND_ROWS] + i64(column) * 2,
              column < k ? 16 : 0);
    column += STAGE_K;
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
      const u8* const piece = from + (is_up ? to_up : 0) + u64(place.x) * pitch + place.y * PIECES * 16;
      copy_if(wanted & in_tile & (DENSE || (K_FIRST ? columns > 0 : has_line)), slot + to + line * PIECES * 16, piece,
              bytes);
    }
    if (K_FIRST) from += u64(STRIP_LINES) * pitch, across_left -= STRIP_LINES;
    else from += PIECES * 16, along_left -= STAGE_K;
  }
};

// A thread copies the same piece of every stage's scales or zero points.
struct RecordCopies {
  static constexpr u32 PIECES = RECORD_BYTES / 16, ROUNDS = ceil_div(STRIPS * PIECES, THREADS);
  struct Piece {
    const u8* from;  // in the weight's first record
    u32 strip, index, record_bytes;
    bool exists;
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
      piece.exists = own < STRIPS && (job.strip + own) * STRIP < in.n;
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
      copy_if(wanted & piece.exists, slot + RECORDS_AT + (round * THREADS + threadIdx.x) * 16, from, 16);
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
      next<TILE_M>(slot);
  }

  template <u32 MOST_ROWS> DEVICE void next(u32 slot) {
    const bool wanted = stages_left-- > 0;
    codes.next(slot, wanted), records.next(slot, wanted), x.next<MOST_ROWS>(slot, wanted);
    commit_copies();
  }
};
