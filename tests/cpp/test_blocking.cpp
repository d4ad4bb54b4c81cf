// How products are cut up on machines other than this one.
#include <stdlib.h>

#include <filesystem>
#include <fstream>

#include "cpu/blocking.h"
#include "cpu/caches.h"
#include "harness.h"
#include "workers.h"

namespace rt::testing {
namespace {

using namespace cpu;

// NEON and AVX2, then AVX-512.
constexpr RegisterTile kTiles[] = {{6, 16, 4}, {6, 64, 4}};

// Layers of transformers and of convolutional networks, both ways round.
constexpr MatmulShape kLargeProducts[] = {
    {1, 128, 3072, 768},  {1, 3072, 128, 768},   {1, 197, 768, 3072}, {1, 768, 197, 3072},
    {1, 1024, 384, 1536}, {1, 4096, 4096, 4096}, {1, 3136, 256, 64},  {1, 64, 12544, 147},
    {1, 32, 49152, 576},  {12, 512, 512, 64},    {5, 300, 1000, 500},
};

template <class Check>
void on_every_machine(const Check& check) {
  for (int64_t l2_bytes : {256 << 10, 512 << 10, 2 << 20}) {
    const UseCaches caches({32 << 10, l2_bytes});
    for (int workers : {1, 2, 6, 16, 64}) {
      for (RegisterTile tile : kTiles) {
        for (const MatmulShape& shape : kLargeProducts) {
          try {
            check(shape, tile, workers);
          } catch (Failure& failure) {
            failure.reason += message(
                "\n  for ", Dims{shape.batches, shape.rows, shape.cols, shape.depth}, " with ",
                workers, " workers, ", tile.cols, " columns and an L2 of ", l2_bytes);
            throw;
          }
        }
      }
    }
  }
}

// The share of the workers' time that is not spent waiting for the last task.
double busy_share(int64_t tasks, int workers) { return double(tasks) / round_up(tasks, workers); }

TEST(blocking_fits_the_cache_and_keeps_every_worker_busy) {
  on_every_machine([](const MatmulShape& shape, RegisterTile tile, int workers) {
    for (cpu::Contiguous b :
         {cpu::Contiguous::Nothing, cpu::Contiguous::Rows, cpu::Contiguous::Columns}) {
      const Blocking blocking = choose_blocking(shape, tile, workers, b);
      CHECK(blocking.cols % tile.cols == 0);
      CHECK(blocking.cols * blocking.depth * tile.element_bytes <= caches().l2_bytes * 3 / 4);
      const int64_t blocks = shape.batches * ceil_div(shape.cols, blocking.cols);
      CHECK(busy_share(blocks * ceil_div(shape.rows, blocking.rows), workers) >= 0.8);
      // No block is packed over and over by different workers.
      CHECK(blocking.packing == Blocking::Ahead || workers < 3 * blocks ||
            blocking.cols * shape.depth < 16384);
    }
  });
}

TEST(packed_blocking_fits_the_cache_and_keeps_every_worker_busy) {
  on_every_machine([](MatmulShape shape, RegisterTile tile, int workers) {
    shape.depth = std::min(shape.depth, kMostPackedDepth);
    const PackedBlocking blocking = choose_packed_blocking(shape, tile, workers);
    CHECK(blocking.cols % tile.cols == 0 && blocking.bands <= ceil_div(shape.rows, tile.rows));
    const int64_t lines = caches().l2_bytes / (shape.depth * tile.element_bytes);
    CHECK(blocking.cols == tile.cols || blocking.cols <= lines / 4);
    CHECK(shape.rows / blocking.bands <= std::max<int64_t>(lines / 2, 48));
    const int64_t tasks = shape.batches * blocking.bands * ceil_div(shape.cols, blocking.cols);
    CHECK(busy_share(tasks, workers) >= 0.8);
  });
}

TEST(blocks_grow_with_the_cache) {
  const auto widths = [](int64_t l2_bytes) {
    const UseCaches caches({32 << 10, l2_bytes});
    const MatmulShape shape{1, 4096, 4096, 768};
    return std::pair{choose_blocking(shape, kTiles[0], 2, cpu::Contiguous::Nothing).cols,
                     choose_packed_blocking(shape, kTiles[0], 2).cols};
  };
  const auto small = widths(512 << 10), large = widths(2 << 20);
  CHECK(large.first >= 3 * small.first && large.second >= 3 * small.second);
}

// A processor's folder in Linux's sysfs.
Caches caches_of(const char* siblings, const char* l1_size, const char* l2_size,
                 const char* l2_sharers) {
  std::string cpu = std::filesystem::temp_directory_path() / "cpuXXXXXX";
  CHECK(mkdtemp(cpu.data()));
  const auto write = [&](const std::string& name, const char* text) {
    const std::filesystem::path path = cpu + name;
    std::filesystem::create_directories(path.parent_path());
    std::ofstream(path) << text << '\n';
  };
  write("/topology/thread_siblings", siblings);
  const char* const levels[][3] = {{"1", l1_size, siblings},
                                   {"1", "96K", siblings},
                                   {"2", l2_size, l2_sharers},
                                   {"3", "32768K", "ffff"}};
  for (int index = 0; const auto& [level, size, sharers] : levels) {
    const std::string cache = message("/cache/index", index++);
    write(cache + "/level", level), write(cache + "/size", size);
    write(cache + "/shared_cpu_map", sharers);
  }
  const Caches found = read_caches(cpu);
  std::filesystem::remove_all(cpu);
  return found;
}

TEST(caches_are_divided_between_cores_but_not_between_sibling_threads) {
  const Caches siblings = caches_of("00000001,00000001", "48K", "2048K", "00000001,00000001");
  CHECK(siblings.l1_bytes == 48 << 10 && siblings.l2_bytes == 2 << 20);
  CHECK(caches_of("1", "32K", "4096K", "f").l2_bytes == 1 << 20);
}

TEST(caches_that_are_unknown_or_absurd_get_usable_sizes) {
  CHECK(read_caches("/no/such/cpu").l2_bytes == Caches().l2_bytes);
  CHECK(caches_of("1", "32K", "", "").l2_bytes == Caches().l2_bytes);
  CHECK(caches_of("1", "32K", "512K", "ffffffff,ffffffff").l2_bytes == 128 << 10);
}

}  // namespace
}  // namespace rt::testing
