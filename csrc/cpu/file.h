#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace rt::cpu {

// Fills `target` from a file, on all threads: from the page cache, a read is bound by one core's
// copying. Returns 0 or an errno, which is ENODATA if the file ends first.
int read_file(int descriptor, int64_t offset, std::span<std::byte> target);

// Maps a range of a file, and returns its address or a negated errno. An `address` other than 0
// names a mapping of the same size to replace: other threads see its old pages or the new ones.
intptr_t map_file(int descriptor, int64_t offset, size_t size, bool shared, intptr_t address);
void unmap_file(intptr_t address, size_t size);

// Gives a range's blocks back to the file system, if that can take them.
void punch_hole(int descriptor, int64_t offset, int64_t size);

}  // namespace rt::cpu
