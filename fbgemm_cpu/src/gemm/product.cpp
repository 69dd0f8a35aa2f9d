#include "gemm/product.h"

#include "runtime/parallel.h"
#include "runtime/scratch.h"

namespace fbgemm_cpu {
namespace {

// A block's rows stay in the second-level cache, beside this block of weights and the next.
constexpr int64_t kBlockInputBytes = 256 << 10;
// With fewer rows, fetching a block of weights takes longer than multiplying by it.
constexpr int64_t kFewestBlockRows = 72;
constexpr int64_t kMostBlockRows = 288;
// The vector multiplications that pay for waking one more thread.
constexpr int64_t kThreadWork = 6000;

// Cuts [0, total) into `count` ranges of whole steps, which differ by one step at most. The longer
// ones come last, where a step may be cut short.
class EvenSplit {
 public:
  EvenSplit(int64_t total, int64_t count, int64_t step = 1)
      : total_(total),
        step_(step),
        size_(divide_up(total, step) / count),
        shorter_(count - divide_up(total, step) % count) {}

  int64_t begin(int64_t i) const {
    return std::min(total_, step_ * (i * size_ + std::max<int64_t>(i - shorter_, 0)));
  }
  int64_t longest() const { return step_ * (size_ + 1); }

 private:
  int64_t total_, step_, size_, shorter_;
};

struct Release {
  ~Release() {
    if (kernel.release) kernel.release();
  }
  const TileKernel& kernel;
};

// Inlined, or GCC finds it free of effects and drops the call.
[[gnu::always_inline]] inline void prefetch_output(const Matrix& output, Patch patch) {
  const int64_t bytes = patch.columns * size_of(output.type);
  for (int row = 0; row < patch.rows; ++row) {
    const char* first = static_cast<char*>(output.at(patch.row + row, patch.column));
    for (int64_t i = 0; i < bytes; i += kLineBytes) __builtin_prefetch(first + i, 1, 2);
  }
}

}  // namespace

struct Product::Block {
  Patch patch;
  InputRows input;
  const RowTerms* terms;
  uint32_t* sums;
  float* expanded;
  const uint8_t* next_weights;
};

void Product::multiply(const Block& block) const {
  const Patch& patch = block.patch;
  const int64_t first_panel = patch.column / kPanelColumns, skipped = patch.column % kPanelColumns;
  const int64_t tiles = divide_up(patch.rows, kernel.rows);
  const EvenSplit split(patch.rows, tiles, kernel.row_step);
  const auto finish = FBGEMM_DISPATCH(finish_patch);

  Tile tile;
  tile.input_stride = block.input.stride;
  tile.weights = weights + first_panel * panel_bytes;
  tile.panel_stride = panel_bytes;
  tile.lines = lines;
  tile.group_lines = group_lines;
  tile.panels = divide_up(skipped + patch.columns, kPanelColumns);
  // The tiles share the fetching of the next block, so that it hides behind all of their work.
  tile.ahead = block.next_weights;
  tile.ahead_step = std::min<int64_t>(
      2 * kLineBytes, divide_up(kBlockPanels * panel_bytes, std::max<int64_t>(tiles * lines, 1)));

  int64_t done = 0;
  do {
    if (expanded_lines) {
      tile.lines = std::min(expanded_lines, lines - done);
      expand(first_panel, tile.panels, done, tile.lines, block.expanded);
      tile.weights = reinterpret_cast<const uint8_t*>(block.expanded);
      tile.panel_stride = tile.lines * kLineBytes;
    }
    tile.resume = done > 0;
    const char* input = block.input.data + done * sizeof(float);
    done += tile.lines;
    for (int64_t i = 0; i < tiles; ++i) {
      const int64_t row = split.begin(i);
      tile.rows = split.begin(i + 1) - row;
      tile.input = input + row * tile.input_stride;
      tile.sums = block.sums + (expanded_lines ? row * kBlockColumns : 0);
      const Patch part = {patch.row + row, patch.column, tile.rows, patch.columns};
      if (done == lines) prefetch_output(epilogue.output, part);
      kernel.multiply(tile);
      tile.ahead += tile.ahead_step * tile.lines;
      if (done == lines) finish(epilogue, tile.sums + skipped, block.terms + row, part);
    }
  } while (done < lines);
}

void Product::run() const {
  if (parts == 0 || rows == 0 || columns == 0) return;
  // A part that begins inside a panel also covers the columns before it.
  const int64_t most_skipped = parts > 1 && columns % kPanelColumns ? kPanelColumns - 1 : 0;
  const int64_t column_blocks = divide_up(columns + most_skipped, kBlockColumns);
  const int64_t passes = divide_up(rows, divide_up(kernel.row_step, 2)) + 1;
  const double work = static_cast<double>(parts) * divide_up(columns, kPanelColumns) *
                      (static_cast<double>(lines) * kernel.words * passes + 8 * (rows + 1));
  const int threads = work < 2 * kThreadWork ? 1 : thread_count();
  const int64_t useful = static_cast<int64_t>(std::min<double>(threads, work / kThreadWork + 1));

  const int64_t most_rows = std::clamp(kBlockInputBytes / std::max<int64_t>(row_bytes, 1),
                                       kFewestBlockRows * (expanded_lines ? 2 : 1), kMostBlockRows);
  int64_t row_blocks = divide_up(rows, most_rows);
  // Each thread readies the rows that it multiplies. Where the outputs are few that is much of the
  // work, so the threads get rows of their own.
  if (useful > 1 && parts * column_blocks < 4 * useful) {
    row_blocks = std::min(divide_up(row_blocks, useful) * useful, divide_up(rows, kernel.rows));
  }
  const EvenSplit row_split(rows, row_blocks, kernel.row_step);
  const int64_t block_rows = row_split.longest(), blocks = parts * row_blocks * column_blocks;
  const int64_t tasks = useful < threads ? std::min(useful, blocks) : blocks;
  const EvenSplit task_split(blocks, tasks);

  parallel_workers(tasks, threads, [&](TaskQueue& queue) {
    const Scratch<char> buffer(block_rows * row_bytes + kLineBytes);
    const Scratch<RowTerms> terms(block_rows);
    const Scratch<uint32_t> sums(((expanded_lines ? block_rows : kernel.rows) + 1) * kBlockColumns);
    const Scratch<float> expanded((expanded_lines + 1) * kBlockColumns);
    const Release release = {kernel};
    Block block = {{}, {}, terms.data(), sums.data(), expanded.data(), nullptr};
    int64_t prepared = -1;
    for (int64_t task; (task = queue.claim()) >= 0;) {
      for (int64_t i = task_split.begin(task); i < task_split.begin(task + 1); ++i) {
        const int64_t strip = i / column_blocks, part = strip % parts;
        if (strip != prepared) {
          prepared = strip;
          block.patch.row = row_split.begin(strip / parts);
          block.patch.rows = row_split.begin(strip / parts + 1) - block.patch.row;
          block.input =
              prepare(part, block.patch.row, block.patch.rows, buffer.data(), terms.data());
        }
        const int64_t begin = part * columns, end = begin + columns;
        const int64_t start = begin - begin % kPanelColumns + i % column_blocks * kBlockColumns;
        if (start >= end) continue;
        block.patch.column = std::max(begin, start);
        block.patch.columns = std::min(end, start + kBlockColumns) - block.patch.column;
        const int64_t next = start + kBlockColumns < end ? start + kBlockColumns : start;
        block.next_weights = weights + next / kPanelColumns * panel_bytes;
        multiply(block);
      }
    }
  });
}

}  // namespace fbgemm_cpu
